"""Read the user's containers as typed columns."""
