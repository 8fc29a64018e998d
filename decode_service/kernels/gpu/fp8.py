"""Multiplies in FP8 with torch's `_scaled_mm`, on cards from Ada on. Each row is rounded under a scale of its own.

That product is fastest with one scale for a whole tensor. So it is given none, and a kernel after it applies those of
the rows and the outputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decode_service.kernels.interface import FP8_GREATEST
from decode_service.quantization.weight import Code, QuantizedWeight

_BLOCK = 1024
_GREATEST = tl.constexpr(FP8_GREATEST)


class ScaledProduct:
    """Holds an FP8 weight that has one scale for each output."""

    name = "torch's FP8 product"

    @staticmethod
    def takes(weight: QuantizedWeight, capability: int) -> bool:
        is_aligned = not any(size % 16 for size in weight.shape)
        return weight.code is Code.E4M3 and weight.scales.shape[1] == 1 and is_aligned and capability >= 89

    def __init__(self, weight: QuantizedWeight, device: torch.device, _dtype: torch.dtype) -> None:
        self._columns = weight.codes.contiguous().to(device).view(torch.float8_e4m3fn).T
        self._scales, self._one = weight.scales.contiguous().to(device), torch.ones((), device=device)

    def __call__(self, x: Tensor) -> Tensor:
        (rows, inputs), outputs = x.shape, len(self._scales)
        rounded, row_scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), self._scales.new_empty(rows)
        block = triton.next_power_of_2(inputs)
        _round_rows[(rows,)](x, rounded, row_scales, inputs, block, num_warps=min(max(block // 512, 1), 16))
        # Unscaled sums would overflow a float16.
        sums = torch._scaled_mm(rounded, self._columns, self._one, self._one, out_dtype=torch.bfloat16)
        out = x.new_empty(rows, outputs)
        _rescale[rows, triton.cdiv(outputs, _BLOCK)](sums, row_scales, self._scales, out, outputs, _BLOCK)
        return out


@triton.jit
def _round_rows(x: tl.tensor, rounded: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + at, inside, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), 1e-30) / _GREATEST
    tl.store(scales + tl.program_id(0), scale)
    tl.store(rounded + at, tl.clamp(row / scale, -_GREATEST, _GREATEST).to(tl.float8e4nv), inside)


@triton.jit
def _rescale(
    sums: tl.tensor, row_scales: tl.tensor, scales: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    factors = tl.load(row_scales + tl.program_id(0)) * tl.load(scales + columns, inside, 0)
    tl.store(out + at, tl.load(sums + at, inside, 0).to(tl.float32) * factors, inside)
