"""The fitted model, as plain arrays."""
