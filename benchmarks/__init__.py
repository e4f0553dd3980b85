"""Benchmarks of briskboost against its peers. See `python -m benchmarks.training --help`."""
