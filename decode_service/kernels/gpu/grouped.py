"""Multiplies each group of rows by a weight of its own, in one launch whose size does not depend on the groups.

The groups' ends are read on the card, so the product can be captured in a graph. A program takes one tile of one group.
There are as many programs as the most ragged groups would need, and those that find no tile end at once.

Quantized weights are unpacked in registers, with integer operations alone, so that any card can take any format.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decode_service.quantization.weight import Code, QuantizedWeight, Weight

_COLUMNS, _DEPTH_BYTES, _LEAST_DEPTH = 64, 128, 32
_FEW_ROWS, _MANY_ROWS = 16, 64  # In a tile.
_PLAIN, _UINT4, _E4M3, _E2M1 = map(tl.constexpr, (-1, int(Code.UINT4), int(Code.E4M3), int(Code.E2M1)))


class GroupedProduct:
    """Holds a weight or a stack of them on the card, with two codes of four bits to a byte."""

    name = "the Triton product"

    def __init__(self, weights: Weight, device: torch.device, dtype: torch.dtype) -> None:
        *stack, outputs, inputs = weights.shape
        self._groups, self._outputs, depth = stack[0] if stack else 1, outputs, _DEPTH_BYTES // dtype.itemsize
        if isinstance(weights, QuantizedWeight):
            tensors = weights.packed_bytes(), weights.scales, weights.zeros
            self._tensors = [tensor.contiguous().to(device) for tensor in tensors]
            code, span = int(weights.code), weights.group if weights.group < inputs else inputs + -inputs % depth
            depth = _LEAST_DEPTH if span % depth else depth
        else:
            self._tensors, code, span = [weights.to(device, dtype)] * 3, _PLAIN.value, inputs
        self._constants = (
            self._groups,
            outputs,
            inputs,
            code,
            span,
            triton.next_power_of_2(self._groups),
            _COLUMNS,
            depth,
        )

    def __call__(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """Compute `x @ weight.T` for groups of rows that end there. A lone weight needs no `ends`."""
        rows, out = len(x), x.new_empty(len(x), self._outputs)
        ends = torch.full([1], rows, dtype=torch.int32, device=x.device) if ends is None else ends
        height = _FEW_ROWS if rows <= _FEW_ROWS * self._groups else _MANY_ROWS
        grid = min(rows, rows // height + self._groups), triton.cdiv(self._outputs, _COLUMNS)
        _multiply_groups[grid](x, ends, *self._tensors, out, *self._constants, height, num_stages=3)
        return out


@triton.jit
def _multiply_groups(
    x: tl.tensor,
    ends: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    SPAN: tl.constexpr,  # How many inputs share a scale.
    GROUP_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    groups = tl.arange(0, GROUP_BLOCK)
    counts = tl.load(ends + groups, groups < GROUPS, 0) - tl.load(
        ends + groups - 1, (groups > 0) & (groups < GROUPS), 0
    )
    tiles = tl.cdiv(counts, ROWS)
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    group = tl.sum(is_before.to(tl.int64))
    if group < GROUPS:
        first = tl.sum(tl.where(is_before, counts - tiles * ROWS, 0)) + tl.program_id(0) * ROWS
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        is_row, is_column = rows < tl.load(ends + group), columns < OUTPUTS
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inputs = start + tl.arange(0, DEPTH)
            left = tl.load(x + rows * INPUTS + inputs[None, :], is_row & (inputs[None, :] < INPUTS), 0)
            lines, inside = group * OUTPUTS + columns, is_column & (inputs[:, None] < INPUTS)
            if CODE == _PLAIN:
                right = tl.load(weights + lines * INPUTS + inputs[:, None], inside, 0)
            else:
                values = _decode(weights, lines, inputs[:, None], inside, INPUTS, CODE)
                at = lines * ((INPUTS + SPAN - 1) // SPAN)
                if SPAN % DEPTH == 0:
                    at, has_scale = at + start // SPAN, is_column
                else:
                    at, has_scale = at + inputs[:, None] // SPAN, inside
                values -= tl.load(zeros + at, has_scale, 0).to(tl.float32)
                right = (values * tl.load(scales + at, has_scale, 0)).to(left.dtype)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(out + rows * OUTPUTS + columns, sums, is_row & is_column)


@triton.jit
def _decode(
    weights: tl.tensor, lines: tl.tensor, inputs: tl.tensor, inside: tl.tensor, INPUTS: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """Load codes as float32. A small float's bits are moved to their places in a float16, and its bias is corrected."""
    if CODE == _UINT4 or CODE == _E2M1:  # noqa: SIM109 (Triton has no `in`.)
        pairs = tl.load(weights + lines * ((INPUTS + 1) // 2) + inputs // 2, inside, 0)
        codes = pairs.to(tl.int32) >> inputs % 2 * 4 & 15
    else:
        codes = tl.load(weights + lines * INPUTS + inputs, inside, 0).to(tl.int32)
    if CODE == _E4M3:
        values = _as_half((codes & 127) << 7 | (codes & 128) << 8) * 256.0
    elif CODE == _E2M1:
        values = _as_half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0
    else:
        values = codes.to(tl.float32)
    return values


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
