"""Computes the row-by-row steps between matrix products, each fused into one pass."""

import numpy as np
from numba import prange

from decode_service.kernels.cpu.simd import LANES, load, silu_times, store
from guiderail_shared.jit import Floats, kernel


@kernel(parallel=True, fastmath={"reassoc", "contract"})
def add_and_normalize(update: Floats, residual: Floats, weight: Floats, epsilon: float) -> None:
    """Add `update` to `residual`, and leave the RMS norm of the sum in `update`."""
    for row in prange(len(update)):
        squares = np.float32(0)
        for index in range(len(weight)):
            value = residual[row, index] + update[row, index]
            residual[row, index] = value
            squares += value * value
        scale = np.float32(1 / np.sqrt(squares / len(weight) + epsilon))
        for index in range(len(weight)):
            update[row, index] = residual[row, index] * scale * weight[index]


@kernel(parallel=True)
def gated_silu(gate_up: Floats, out: Floats) -> None:
    """Write `silu(gate) * up` to `out`, where each row holds its gate and then its up."""
    width = out.shape[1]
    whole = width - width % LANES
    for row in prange(len(out)):
        source, target = gate_up[row], out[row]
        for index in range(0, whole, LANES):
            store(target, index, silu_times(load(source, index), load(source, width + index)))
        for index in range(whole, width):
            target[index] = source[index] * source[width + index] / (1 + np.exp(-source[index]))
