"""SIMD prediction, which evaluates a tree on a block of rows at once."""
