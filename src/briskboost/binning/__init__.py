"""Discretize features into bins for training."""
