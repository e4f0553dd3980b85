"""Exact SHAP values of an ensemble. `tree_shap.py` describes the algorithm."""
