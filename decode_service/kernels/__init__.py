"""Computes a forward pass's arithmetic in three ways: in Numba for CPUs, in Triton for GPUs, and in plain torch."""
