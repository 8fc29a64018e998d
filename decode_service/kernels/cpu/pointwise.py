"""Computes the row-by-row steps between matrix products, each fused into one pass."""

import numpy as np
from numba import prange

from decode_service.kernels.cpu.simd import LANES, exp, fma, load, splat, store
from decode_service.kernels.interface import GELU_CUBIC, GELU_LINEAR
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
def act_and_mul(gate_up: Floats, is_gelu: bool, out: Floats) -> None:
    """Write `activation(gate) * up` to `out`, where each row holds its gate and then its up."""
    width, (linear, cubic) = out.shape[1], (GELU_LINEAR, GELU_CUBIC) if is_gelu else (1.0, 0.0)
    whole = width - width % LANES
    for row in prange(len(out)):
        source, target = gate_up[row], out[row]
        for index in range(0, whole, LANES):
            gates = load(source, index)
            exponents = gates * fma(gates * splat(-cubic), gates, splat(-linear))
            store(target, index, gates * load(source, width + index) / (splat(1) + exp(exponents)))
        for index in range(whole, width):
            gate = source[index]
            target[index] = gate * source[width + index] / (1 + np.exp(-gate * (linear + cubic * gate * gate)))
