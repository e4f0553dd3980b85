"""Split finding, as scalar functions that every engine compiles."""
