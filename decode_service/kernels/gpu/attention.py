"""Computes causal attention over a token-granular pool, as `tasks` lays it out. Tiles go to `prompt_attention`.

A query head of a row is a *lane*, and all lanes of a task meet each key once. The grids depend only on the number of
rows, so that a CUDA graph can be replayed for any contexts.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from decode_service.kernels.gpu import prompt_attention, tasks
from decode_service.kernels.gpu.shapes import Shape, shape_of
from decode_service.kernels.interface import NO_SINK, RowContexts, Scoring
from guiderail_shared.jit import Ints

_FIELDS, _LOWEST = tl.constexpr(tasks.TASK_FIELDS), tl.constexpr(NO_SINK)
_PARTS = 8  # Merged at a time.
_MERGING_ROWS = 256  # At once. These fill a card, and a program for each row of a prompt would start only to end.


def attention_metadata(contexts: RowContexts, shape: Shape, shares_prefixes: bool) -> list[Ints]:
    """Return the slots, the positions, and what `make_tasks` gives."""
    tables = tasks.make_tasks(*contexts, shape.rows, shape.processors, shares_prefixes)
    return [contexts.slots, contexts.positions, *tables]


def attend(queries: Tensor, keys: Tensor, values: Tensor, metadata: Sequence[Tensor], scoring: Scoring) -> Tensor:
    """Run the tiles and the tasks, and then merge the parts that the tasks have left."""
    (rows, heads, size), (kv_heads, capacity, _) = queries.shape, keys.shape
    slots, positions, tiles, narrow, wide, merged, parts = metadata
    shape, out = shape_of(heads, kv_heads, size, queries.dtype, keys.device), torch.empty_like(queries)
    prompt_attention.attend(queries, keys, values, slots, tiles, scoring, shape, out)
    narrow_rows, wide_rows, _ = shape.rows
    count = tasks.most_parts(rows, wide_rows, shape.processors)
    sums, stats = (queries.new_empty(count, heads, last, dtype=torch.float32) for last in (size, 2))
    arguments = queries, keys, values, slots, positions, parts, sums, stats, capacity, scoring.window, scoring.scale
    launches = [(narrow, shape.narrow), (wide, shape.wide)]
    for table, (lanes, block, warps, stages) in launches if min(rows, wide_rows) > narrow_rows else launches[:1]:
        grid = min(len(table) - 1, 2 * tasks.SPLITS * shape.processors), kv_heads
        sizes = heads, shape.group, size, shape.padded, lanes, block
        _attend[grid](table, *arguments, scoring.cap, *sizes, num_warps=warps, num_stages=stages)
    grid = min(rows, _MERGING_ROWS), heads
    _merge[grid](merged, parts, sums, stats, scoring.sinks, out, heads, size, shape.padded, _PARTS, num_warps=2)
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
            key = tl.load(keys + at, inside, 0.0).to(query.dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
            age = position[:, None] - index[None, :]
            scores = tl.where((age >= 0) & (age < window) & (index < high)[None, :], scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            value = tl.load(values + at, inside, 0.0).to(query.dtype)
            total = tl.dot(weights.to(value.dtype), value, total * shrink[:, None], input_precision="ieee")
            peak, mass = higher, mass * shrink + tl.sum(weights, 1)
        part = (tl.load(parts + row, is_live, 0) + tl.load(task + 5)).to(tl.int64) * HEADS + head
        tl.store(sums + part[:, None] * SIZE + dims, total, is_own)
        tl.store(stats + 2 * part, peak, is_live)
        tl.store(stats + 2 * part + 1, mass, is_live)


@triton.jit
def _merge(
    rows: tl.tensor,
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
    """Combine each listed row's parts, for one head. It starts from the sink, so padding, with no parts, is zeros."""
    head, dims = tl.program_id(1), tl.arange(0, PADDED)
    for number in range(tl.program_id(0), tl.load(rows), tl.num_programs(0)):
        row = tl.load(rows + number + 1)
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
