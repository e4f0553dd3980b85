"""Read CSV, Parquet and xlsx files as typed columns."""
