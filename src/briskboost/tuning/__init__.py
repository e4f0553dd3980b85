"""The automatic fit, and holdouts that respect the dependence between rows."""
