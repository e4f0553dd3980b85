"""Adapters that give every library the same interface and equivalent parameters."""
