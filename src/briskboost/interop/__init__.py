"""Import models from XGBoost, LightGBM and scikit-learn, and export models to ONNX."""
