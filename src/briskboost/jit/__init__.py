"""Compilation with Numba: decorators, kernel argument types, intrinsics and the thread pool."""
