"""Plots of a fitted model. Each draws on `ax`, or on a new figure, and returns the axes."""

from briskboost.plot.overview import importance, learning_curve
from briskboost.plot.shap import dependence, shap_summary, waterfall
from briskboost.plot.trees import tree

__all__ = ["dependence", "importance", "learning_curve", "shap_summary", "tree", "waterfall"]
