"""The scikit-learn adapter: parameters, input validation and the public methods."""
