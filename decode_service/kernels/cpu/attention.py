"""Computes causal attention over a token-granular pool, for any mix of requests and any number of new tokens each.

A layer's keys and values are `[kv head, slot, width]`. The width is the head's size padded with zeros to whole strips.
What a tile of rows has in common goes to `shared_prefix`. Each query then reads the rest of its context alone.
"""

import numpy as np
from numba import prange

from decode_service.kernels.cpu import shared_prefix
from decode_service.kernels.cpu.shared_prefix import QUERIES, STEP
from decode_service.kernels.cpu.simd import LANES, exp, fma, greatest, load, maximum, soft_cap, splat, store, total
from decode_service.kernels.cpu.tasks import claim_task, split_tasks
from guiderail_shared.jit import Floats, Ints, kernel

STRIP = 4 * LANES  # As much of a head as is held in registers at once.


@kernel(parallel=True)
def attend(
    queries: Floats,
    keys: Floats,
    values: Floats,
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
    """Write each row's attention to `out`. A row reads the last `window` of `context[start : start + position + 1]`.

    A sink is a score with no value. A task is one KV head of one of the `tiles`.
    """
    heads, width = queries.shape[1:]
    group = heads // len(keys)
    runs = split_tasks(len(keys) * len(tiles), threads)  # One head's tasks are adjacent, for the cache.
    for thread in prange(threads):
        scores = np.empty(positions.max() + 1 + LANES, np.float32)
        lanes, sums = np.zeros((width, QUERIES), np.float32), np.zeros((width, QUERIES), np.float32)
        stats = np.zeros((2, QUERIES), np.float32)
        task = claim_task(runs, thread)
        while task >= 0:
            kv_head, (first, end, high) = task // len(tiles), tiles[task % len(tiles)]
            low = min(max(positions[first:end].max() + 1 - window, 0), high)
            high -= (high - low) % STEP
            own_keys, own_values, count = keys[kv_head], values[kv_head], (end - first) * group
            if low < high:
                for lane in range(count):
                    row, head = first + lane // group, kv_head * group + lane % group
                    stats[0, lane], stats[1, lane] = sinks[head], 1
                    for index in range(width):
                        lanes[index, lane], sums[index, lane] = queries[row, head, index] * scale, 0
                shared = context[starts[first] + low : starts[first] + high]
                shared_prefix.attend(lanes, own_keys, own_values, shared, cap, sums, stats)
            for lane in range(count):
                row, head = first + lane // group, kv_head * group + lane % group
                slots, summed = context[starts[row] : starts[row] + positions[row] + 1], out[row, head]
                peak, mass = (stats[0, lane], stats[1, lane]) if low < high else (sinks[head], np.float32(1))
                for index in range(width):
                    summed[index] = sums[index, lane] if low < high else 0
                oldest = max(len(slots) - window, 0)
                for part in (slots[oldest:low], slots[max(high, oldest) :]):
                    if len(part):
                        _score(queries[row, head], own_keys, part, scale, scores)
                        peak, shrink, more = _softmax(scores, len(part), cap, peak)
                        _accumulate(own_values, part, scores, shrink, summed)
                        mass = mass * shrink + more
                for index in range(0, width, LANES):
                    store(summed, index, load(summed, index) * splat(1 / mass))
            task = claim_task(runs, thread)


@kernel(forceinline=True)
def _score(query: Floats, keys: Floats, slots: Ints, scale: float, scores: Floats) -> None:
    """Write one query's scaled dot products with the keys at `slots` into `scores`."""
    width, factor = len(query), splat(scale)
    for strip in range(0, width, STRIP):
        q0, q1 = load(query, strip) * factor, load(query, strip + LANES) * factor
        q2, q3 = load(query, strip + 2 * LANES) * factor, load(query, strip + 3 * LANES) * factor
        for token in range(len(slots)):
            at = slots[token] * width + strip
            dot = fma(q1, load(keys, at + LANES), q0 * load(keys, at))
            dot = fma(q3, load(keys, at + 3 * LANES), fma(q2, load(keys, at + 2 * LANES), dot))
            scores[token] = scores[token] + total(dot) if strip else total(dot)


@kernel(forceinline=True)
def _softmax(scores: Floats, count: int, cap: float, before: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    """Turn scores into weights, as one step of an online softmax.

    Return the new peak, the factor by which earlier weights shrink, and the total of the new weights.
    """
    for token in range(0, count if cap else 0, LANES):
        store(scores, token, soft_cap(load(scores, token), cap))
    for token in range(count, count + LANES):
        scores[token] = -np.inf
    highest = splat(before)
    for token in range(0, count, LANES):
        highest = maximum(highest, load(scores, token))
    peak, running = greatest(highest), splat(0)
    for token in range(0, count, LANES):
        weights = exp(load(scores, token) - splat(peak))
        store(scores, token, weights)
        running = running + weights
    return peak, greatest(exp(splat(before - peak))), total(running)


@kernel(forceinline=True)
def _accumulate(values: Floats, slots: Ints, weights: Floats, shrink: np.float32, out: Floats) -> None:
    """Scale `out` by `shrink`, and add the weighted values at `slots`."""
    width = len(out)
    for strip in range(0, width, STRIP):
        v0 = v1 = v2 = v3 = splat(0)
        for token in range(len(slots)):
            at, weight = slots[token] * width + strip, splat(weights[token])
            v0, v1 = fma(weight, load(values, at), v0), fma(weight, load(values, at + LANES), v1)
            v2, v3 = fma(weight, load(values, at + 2 * LANES), v2), fma(weight, load(values, at + 3 * LANES), v3)
        for index, vector in enumerate((v0, v1, v2, v3)):
            at = strip + index * LANES
            store(out, at, fma(load(out, at), splat(shrink), vector))
