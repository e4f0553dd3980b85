"""Prediction from a fitted model."""
