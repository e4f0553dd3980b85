"""The distributed engine, whose rows are on the workers of a Dask cluster."""
