"""Computes causal attention over a token-granular pool, one task at a time, as `tasks` lays them out.

A query head of a row is a *lane*, and all lanes of a task meet each key once. The grids and the size of every array but
the last depend only on the number of rows, so that a CUDA graph can be replayed for any contexts.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from decode_service.kernels.gpu import tasks
from decode_service.kernels.gpu.shapes import Shape, shape_of
from decode_service.kernels.interface import NO_SINK, RowContexts, Scoring
from guiderail_shared.jit import Ints

_FIELDS, _LOWEST = tl.constexpr(tasks.FIELDS), tl.constexpr(NO_SINK)
_PARTS = 8  # Merged at a time.


def attention_metadata(contexts: RowContexts, shape: Shape, shares_prefixes: bool) -> list[Ints]:
    """Return the slots, the tables of narrow and of wide tasks, where each row's parts begin, and the positions.

    A table of tasks has their count in its first row.
    """
    found, parts = tasks.make_tasks(*contexts, shape.most_rows, shape.splits, shares_prefixes)
    is_narrow = found[:, 1] * shape.group <= shape.lanes[0]
    tables = np.zeros((2, 1 + tasks.most_tasks(len(contexts.starts), shape.splits), tasks.FIELDS), np.int32)
    for table, own in zip(tables, (found[is_narrow], found[~is_narrow]), strict=True):
        table[0, 0], table[1 : 1 + len(own)] = len(own), own
    return [contexts.slots, *tables, parts, contexts.positions]


def attend(queries: Tensor, keys: Tensor, values: Tensor, metadata: Sequence[Tensor], scoring: Scoring) -> Tensor:
    """Run the tasks of each table, and then merge each row's parts."""
    (rows, heads, size), (kv_heads, capacity, _) = queries.shape, keys.shape
    context, *tables, parts, positions = metadata
    shape = shape_of(heads, kv_heads, size, keys.dtype, keys.device)
    count = tasks.most_parts(rows, shape.splits, shape.most_rows)
    sums, stats = (queries.new_empty(count, heads, last, dtype=torch.float32) for last in (size, 2))
    tensors = queries, keys, values, context, positions, parts, sums, stats
    for table, lanes in zip(tables, shape.lanes, strict=True):
        if lanes == shape.lanes[0] or rows * shape.group > shape.lanes[0]:
            grid = min(len(table) - 1, 2 * shape.splits), kv_heads
            sizes = heads, shape.group, size, shape.padded, lanes, shape.block
            _attend[grid](table, *tensors, capacity, scoring.window, scoring.scale, scoring.cap, *sizes, num_stages=2)
    out = torch.empty_like(queries)
    _merge[rows, heads](parts, sums, stats, scoring.sinks, out, heads, size, shape.padded, _PARTS, num_warps=2)
    return out


@triton.jit(do_not_specialize=["capacity", "window"])
def _attend(
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    context: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the tasks of one table, for one KV head. Each leaves a part for each of its lanes.

    A part is a sum of weighted values, with `stats`: the peak score, and the total weight relative to that peak.
    """
    kv_head, lanes, dims = tl.program_id(1), tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    head, pool = kv_head * GROUP + lanes % GROUP, kv_head.to(tl.int64) * capacity
    for number in range(tl.program_id(0), tl.load(table), tl.num_programs(0)):
        task = table + (number + 1) * _FIELDS
        row, is_live = tl.load(task) + lanes // GROUP, lanes < tl.load(task + 1) * GROUP
        slots, high = context + tl.load(task + 2), tl.load(task + 4)
        position = tl.load(positions + row, is_live, high)
        low = tl.maximum(tl.load(task + 3), tl.min(position) + 1 - window)
        is_own = is_live[:, None] & (dims < SIZE)
        query = tl.load(queries + (row * HEADS + head)[:, None] * SIZE + dims, is_own, 0)
        peak, mass = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
        total = tl.zeros([LANES, PADDED], tl.float32)
        for start in range(low, high, BLOCK):
            index = start + tl.arange(0, BLOCK)
            at = (pool + tl.load(slots + index, index < high, 0))[:, None] * SIZE + dims
            inside = (index < high)[:, None] & (dims < SIZE)
            scores = tl.dot(query, tl.trans(tl.load(keys + at, inside, 0)), input_precision="ieee") * scale
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
            age = position[:, None] - index[None, :]
            scores = tl.where((age >= 0) & (age < window) & (index < high)[None, :], scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            value = tl.load(values + at, inside, 0)
            total = tl.dot(weights.to(value.dtype), value, total * shrink[:, None], input_precision="ieee")
            peak, mass = higher, mass * shrink + tl.sum(weights, 1)
        part = (tl.load(parts + row, is_live, 0) + tl.load(task + 5)).to(tl.int64) * HEADS + head
        tl.store(sums + part[:, None] * SIZE + dims, total, is_own)
        tl.store(stats + 2 * part, peak, is_live)
        tl.store(stats + 2 * part + 1, mass, is_live)


@triton.jit
def _merge(
    parts: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Combine the parts of one row and head. It starts from the sink, so a row of padding, with no parts, is zeros."""
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    peak, mass, total = tl.load(sinks + head), tl.full([], 1, tl.float32), tl.zeros([PADDED], tl.float32)
    end = tl.load(parts + row + 1)
    for start in range(tl.load(parts + row), end, BLOCK):
        index = start + tl.arange(0, BLOCK)
        part, inside = index.to(tl.int64) * HEADS + head, index < end
        peaks = tl.load(stats + 2 * part, inside, -float("inf"))
        higher = tl.maximum(peak, tl.max(peaks))
        weights, shrink = tl.exp(peaks - higher), tl.exp(peak - higher)
        own = tl.load(sums + part[:, None] * SIZE + dims[None, :], inside[:, None] & (dims < SIZE)[None, :], 0)
        total = total * shrink + tl.sum(own * weights[:, None], 0)
        peak, mass = higher, mass * shrink + tl.sum(weights * tl.load(stats + 2 * part + 1, inside, 0))
    tl.store(out + (row.to(tl.int64) * HEADS + head) * SIZE + dims, total / mass, dims < SIZE)
