"""Read the models of XGBoost, LightGBM and scikit-learn."""
