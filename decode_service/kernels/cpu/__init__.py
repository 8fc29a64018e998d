"""Numba kernels, in float32."""
