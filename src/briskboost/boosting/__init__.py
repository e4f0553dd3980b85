"""The boosting loop, and its configuration, data, early stopping and checkpoints."""
