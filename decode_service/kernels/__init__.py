"""The arithmetic of a step, three times over: in Numba for CPUs, in Triton for GPUs, and in plain torch."""
