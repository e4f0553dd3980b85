"""Training, binning and prediction on an NVIDIA GPU."""
