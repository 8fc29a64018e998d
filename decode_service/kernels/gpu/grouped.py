"""Multiplies each group of rows by a weight of its own, in one launch whose size does not depend on the groups.

The groups' ends are read on the card, so the product can be captured in a graph. A program takes one tile of one group.
There are as many programs as the most ragged groups would need, and those that find no tile end at once.
"""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS, _DEPTH_BYTES = 64, 128
_FEW_ROWS, _MANY_ROWS = 16, 64  # In a tile.


def multiply(weights: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """Compute `x @ weight.T` for each group, where `weights` are `[group, output, input]`."""
    (groups, outputs, inputs), rows = weights.shape, len(x)
    out, height = x.new_empty(rows, outputs), _FEW_ROWS if rows <= _FEW_ROWS * groups else _MANY_ROWS
    grid = min(rows, rows // height + groups), triton.cdiv(outputs, _COLUMNS)
    blocks = triton.next_power_of_2(groups), height, _COLUMNS, _DEPTH_BYTES // x.itemsize
    _multiply_groups[grid](x, ends, weights, out, groups, outputs, inputs, *blocks, num_stages=3)
    return out


@triton.jit
def _multiply_groups(
    x: tl.tensor,
    ends: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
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
            at = (group * OUTPUTS + columns) * INPUTS + inputs[:, None]
            right = tl.load(weights + at, is_column & (inputs[:, None] < INPUTS), 0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(out + rows * OUTPUTS + columns, sums, is_row & is_column)
