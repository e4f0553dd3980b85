"""Synthetic and real datasets for the benchmarks."""
