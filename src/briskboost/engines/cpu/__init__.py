"""The multithreaded CPU engine."""
