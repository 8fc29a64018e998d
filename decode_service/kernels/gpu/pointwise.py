"""Computes the row-by-row steps between matrix products, each fused into one pass and done in float32."""

import triton
import triton.language as tl
from torch import Tensor

from decode_service.kernels.interface import GELU_CUBIC, GELU_LINEAR, Activation

_BLOCK = 1024


def add_and_normalize(update: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    block = triton.next_power_of_2(len(weight))
    _add_and_normalize[(len(update),)](
        update, residual, weight, epsilon, len(weight), block, num_warps=min(max(block // 512, 1), 16)
    )


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    terms = (1.0, 0.0) if activation is Activation.SILU else (GELU_LINEAR, GELU_CUBIC)
    _act_and_mul[rows, triton.cdiv(width, _BLOCK)](gate_up, out, *terms, width, _BLOCK)
    return out


@triton.jit
def _add_and_normalize(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    total = tl.load(update + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(residual + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon)
    tl.store(update + at, total * scale * tl.load(weight + columns, inside, 0).to(tl.float32), inside)


@triton.jit
def _act_and_mul(
    gate_up: tl.tensor, out: tl.tensor, linear: tl.tensor, cubic: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, inside = tl.program_id(0).to(tl.int64), columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate * (linear + cubic * gate * gate)) * up, inside)
