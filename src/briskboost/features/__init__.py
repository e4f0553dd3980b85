"""Encode typed columns as the features that trees test."""
