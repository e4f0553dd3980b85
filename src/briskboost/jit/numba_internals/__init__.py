"""The only code that uses Numba's private classes."""
