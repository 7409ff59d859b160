"""Numba compilation, caching and vector intrinsics."""
