"""Computes causal attention over a bfloat16 pool, as two matrix products for each chunk of a context.

A chunk's keys and values are gathered from their slots into `microkernel`'s panels, once for all the queries that read
them. So one path serves a decoding row's few heads, a draft, a prompt, and the rows of many requests over a shared
prefix. Queries and softmax weights are rounded to bfloat16. Scores, the online softmax and all sums are in float32.

Take three requests with the same first 100 slots, of which the second has a draft, and a fourth that shares nothing:

    first row   end   shared slots
    0           5     100            Five rows read these together. Each request's rows then read the rest of their own
    5           6     0
"""

import math
from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from decode_service.kernels.cpu.bfloat16 import narrow, transpose, zip_high, zip_low
from decode_service.kernels.cpu.microkernel import microkernel
from decode_service.kernels.cpu.shared_prefix import common_length
from decode_service.kernels.cpu.simd import (
    LANES,
    aligned,
    exceeds,
    greatest,
    keep_lanes,
    load,
    maximum,
    prefetch,
    rough_exp2,
    soft_cap,
    splat,
    store,
    total,
)
from decode_service.kernels.cpu.tasks import claim_task, split_tasks
from guiderail_shared.jit import Floats, Ints, inline_kernel, int64, kernel

QUERIES = 48  # The most in a tile, unless one row has more.
_PANEL = 4 * LANES  # A head's width is a multiple of this.
_BAND = 6 if LANES == 16 else 2  # As many queries as have room for their sums in registers.
_CHUNK = 128
_SLACK = 8  # A score may pass the peak by so much before the peak is raised, which is then rarely.
_LOG2_E = math.log2(math.e)  # Scores are in powers of two.

_score, _accumulate = microkernel(_BAND, 4), microkernel(_BAND, 4, accumulates=True)


class _Scratch(NamedTuple):
    """One thread's memory. The first five hold the state of a tile's queries."""

    queries: Ints  # [query, pair]
    ends: NDArray[np.int64]  # How long each query's context is.
    peaks: Floats
    masses: Floats  # [query, lane]: the total of its weights, still to be summed over the lanes.
    sums: Floats  # [query, width]
    offsets: NDArray[np.int64]  # Where the chunk's tokens are in a head's keys, and then the next chunk's.
    keys: Ints  # [panel of tokens, pair, token]
    values: Ints  # [panel of the width, pair of tokens, place in the panel]
    scores: Floats  # [query of a band, token]
    weights: Ints  # [query of a band, pair of tokens]


@kernel()
def tiles(context: Ints, starts: Ints, positions: Ints, group: int, across_requests: bool) -> Ints:
    """Cut the rows into tiles. Each is its first row, its end, and how many leading slots its requests share."""
    found, count, most = np.empty((len(starts), 3), np.int32), 0, max(QUERIES // group, 1)
    first = int64(0)
    while first < len(starts):
        end = _request_end(starts, first, min(first + most, len(starts)))
        requests, shared = 1, int64(positions[first] + 1)
        while across_requests and end < len(starts):
            further = _request_end(starts, end, min(first + most + 1, len(starts)))
            same = common_length(context, starts[first], starts[end], min(shared, positions[end] + 1))
            # Sharing saves all but one of the requests from gathering those slots.
            if further == end or further - first > most or same < _PANEL or same * requests < shared * (requests - 1):
                break
            end, requests, shared = further, requests + 1, same
        found[count, 0], found[count, 1], found[count, 2] = first, end, shared if requests > 1 else 0
        first, count = end, count + 1
    return found[:count]


@kernel()
def _request_end(starts: Ints, first: int, limit: int) -> int:
    """Return the end of the rows from `first` on that belong to one request, or `limit` if that is less."""
    end = first
    while end < limit and starts[end] == starts[first]:
        end += 1
    return end


@kernel(parallel=True)
def attend(
    queries: Floats,
    keys: Ints,
    values: Ints,
    context: Ints,
    starts: Ints,
    positions: Ints,
    tiles: Ints,
    sinks: Floats,
    scale: float,
    cap: float,
    window: int,
    threads: int,
    out: Floats,
) -> None:
    """Compute what `attention.attend` does, where keys and values are `[kv head, slot, pair]`."""
    runs = split_tasks(len(keys) * len(tiles), threads)  # One head's tasks are adjacent, for the cache.
    for thread in prange(threads):
        _run_tasks(
            queries,
            keys,
            values,
            context,
            starts,
            positions,
            tiles,
            sinks,
            scale,
            cap,
            window,
            out,
            runs,
            int64(thread),
        )


@kernel()
def _run_tasks(
    queries: Floats,
    keys: Ints,
    values: Ints,
    context: Ints,
    starts: Ints,
    positions: Ints,
    tiles: Ints,
    sinks: Floats,
    scale: float,
    cap: float,
    window: int,
    out: Floats,
    runs: NDArray[np.int64],
    thread: int,
) -> None:
    """Attend for one KV head of one tile at a time: over the shared slots, and then over each request's own."""
    heads, width = queries.shape[1:]
    group, factor = heads // len(keys), splat(scale * _LOG2_E)
    own = _allocate(max(QUERIES, group), width)
    task = claim_task(runs, thread)
    while task >= 0:
        kv_head, tile = divmod(task, len(tiles))
        first, end, shared = int64(tiles[tile, 0]), int64(tiles[tile, 1]), int64(tiles[tile, 2])
        for query in range((end - first) * group):
            row, head = first + query // group, kv_head * group + query % group
            own.ends[query], own.peaks[query] = positions[row] + 1, sinks[head] * _LOG2_E
            store(own.masses, query * LANES, splat(1 / LANES))  # The sink's weight.
            for index in range(0, width, 2 * LANES):
                at = (row * heads + head) * width + index
                rounded = narrow(load(queries, at) * factor, load(queries, at + LANES) * factor)
                store(own.queries, (query * width + index) // 2, rounded)
            for index in range(0, width, LANES):
                store(own.sums, query * width + index, splat(0))
        pool, row = (keys[kv_head], values[kv_head]), first
        zero = int64(0)  # For a literal, Numba would compile the function a second time.
        slots = context[starts[first] : starts[first] + shared]
        _attend_span(own, *pool, slots, zero, zero, (end - first) * group, cap * _LOG2_E, window)
        while row < end:
            stop = _request_end(starts, row, end)
            slots = context[starts[row] : starts[row] + positions[stop - 1] + 1]
            _attend_span(
                own, *pool, slots, shared, (row - first) * group, (stop - first) * group, cap * _LOG2_E, window
            )
            row = stop
        for query in range((end - first) * group):
            at = ((first + query // group) * heads + kv_head * group + query % group) * width
            share = splat(1 / total(load(own.masses, query * LANES)))
            for index in range(0, width, LANES):
                store(out, at + index, load(own.sums, query * width + index) * share)
        task = claim_task(runs, thread)


@kernel()
def _allocate(queries: int, width: int) -> _Scratch:
    return _Scratch(
        aligned(queries * width // 2).view(np.int32),
        np.empty(queries, np.int64),
        aligned(queries),
        aligned(queries * LANES),
        aligned(queries * width),
        np.empty(2 * _CHUNK, np.int64),
        aligned(_CHUNK * width // 2).view(np.int32),
        aligned(_CHUNK * width // 2).view(np.int32),
        aligned(_BAND * _CHUNK),
        aligned(_BAND * _CHUNK // 2).view(np.int32),
    )


@kernel(_nrt=False)
def _attend_span(
    own: _Scratch, keys: Ints, values: Ints, slots: Ints, low: int, first: int, end: int, cap: float, window: int
) -> None:
    """Attend the tile's queries from `first` to `end` to `slots[low:]`, each to those that are in its window."""
    pairs, shortest = keys.shape[1], own.ends[first]
    for query in range(first, end):
        shortest = min(shortest, own.ends[query])
    for start in range(max(low, shortest - window), len(slots), _CHUNK):
        count = min(len(slots) - start, _CHUNK)
        for token in range(2 * _CHUNK):  # The last token stands in for those past the end, which get no weight.
            own.offsets[token] = slots[min(start + token, len(slots) - 1)] * pairs
        _gather(own, keys, values, count)
        for band in range(first, end, _BAND):
            rows = min(end - band, _BAND)
            for token in range(0, count, _PANEL):
                _score(
                    rows, pairs, own.queries, band * pairs, pairs, own.keys, token * pairs, own.scores, token, _CHUNK
                )
            for row in range(rows):
                seen = own.ends[band + row] - start
                _softmax(own, row, band + row, count, seen - window, min(seen, count), cap, 2 * pairs)
            for index in range(0, 2 * pairs, _PANEL):
                at, corner = index * _CHUNK // 2, band * 2 * pairs + index
                _accumulate(
                    rows, (count + 1) // 2, own.weights, 0, _CHUNK // 2, own.values, at, own.sums, corner, 2 * pairs
                )


@inline_kernel
def _gather(own: _Scratch, keys: Ints, values: Ints, count: int) -> None:
    """Lay a chunk's keys and values out as panels, and start fetching the next chunk's."""
    pairs = keys.shape[1]
    for token in range(0, count, LANES):
        corner = token // _PANEL * _PANEL * pairs + token % _PANEL
        for pair in range(0, pairs, LANES):
            transpose(keys, own.offsets, token, pair, own.keys, corner + pair * _PANEL, _PANEL)
    for token in range(0, count, 2):
        for pair in range(0, pairs, LANES):
            even, odd = load(values, own.offsets[token] + pair), load(values, own.offsets[token + 1] + pair)
            at = (2 * pair // _PANEL * _CHUNK + token) * _PANEL // 2 + 2 * pair % _PANEL
            store(own.values, at, zip_low(even, odd))
            store(own.values, at + LANES, zip_high(even, odd))
            for ahead in (own.offsets[_CHUNK + token] + pair, own.offsets[_CHUNK + token + 1] + pair):
                prefetch(keys, ahead)
                prefetch(values, ahead)


@inline_kernel
def _softmax(own: _Scratch, row: int, query: int, count: int, low: int, high: int, cap: float, width: int) -> None:
    """Turn a query's scores for the tokens from `low` to `high` into weights, as one step of an online softmax."""
    at, padded = row * _CHUNK, count + -count % (2 * LANES)
    for token in range(0, padded if cap or low > 0 or high < padded else 0, LANES):
        capped = soft_cap(load(own.scores, at + token), cap)
        store(own.scores, at + token, keep_lanes(capped, max(low, 0) - token, max(high, 0) - token))
    highest = splat(own.peaks[query])
    for token in range(0, padded, 2 * LANES):
        highest = maximum(highest, maximum(load(own.scores, at + token), load(own.scores, at + token + LANES)))
    mass = load(own.masses, query * LANES)
    if exceeds(highest, splat(own.peaks[query] + _SLACK)):
        top = greatest(highest)
        shrink = rough_exp2(splat(own.peaks[query] - top))
        own.peaks[query], mass = top, mass * shrink
        for index in range(query * width, (query + 1) * width, LANES):
            store(own.sums, index, load(own.sums, index) * shrink)
    peak = splat(own.peaks[query])
    for token in range(0, padded, 2 * LANES):
        first = rough_exp2(load(own.scores, at + token) - peak)
        second = rough_exp2(load(own.scores, at + token + LANES) - peak)
        store(own.weights, (at + token) // 2, narrow(first, second))
        mass = mass + (first + second)
    store(own.masses, query * LANES, mass)
