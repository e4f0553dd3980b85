"""The model file. docs/file-format.md specifies it."""
