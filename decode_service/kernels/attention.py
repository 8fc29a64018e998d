"""Causal attention over a token-granular pool, for any mix of requests and any number of new tokens each.

A layer's keys and values are `[kv head, slot, width]`. The width is the head's size padded with zeros to whole strips.
"""

import numpy as np
from numba import prange

from decode_service.kernels.simd import LANES, exp, fma, greatest, load, maximum, splat, store, total
from shared.jit import Floats, Ints, kernel

STRIP = 4 * LANES  # As much of a head as is held in registers at once.


@kernel(parallel=True)
def rotate_and_store(
    qkv: Floats, cos: Floats, sin: Floats, slots: Ints, keys: Floats, values: Floats, queries: Floats
) -> None:
    """Split `[row, head, size]` into rotated queries, and rotated keys and values that go to each row's slot."""
    heads, kv_heads, size = queries.shape[1], len(keys), qkv.shape[2]
    for row in prange(len(qkv)):
        for head in range(heads):
            _rotate(qkv[row, head], cos[row], sin[row], queries[row, head])
        for head in range(kv_heads):
            _rotate(qkv[row, heads + head], cos[row], sin[row], keys[head, slots[row]])
            for index in range(values.shape[2]):
                values[head, slots[row], index] = qkv[row, heads + kv_heads + head, index] if index < size else 0


@kernel(forceinline=True)
def _rotate(vector: Floats, cos: Floats, sin: Floats, out: Floats) -> None:
    half = len(cos)
    for index in range(half):
        out[index] = vector[index] * cos[index] - vector[half + index] * sin[index]
    for index in range(half):
        out[half + index] = vector[half + index] * cos[index] + vector[index] * sin[index]
    for index in range(2 * half, len(out)):
        out[index] = 0


@kernel(parallel=True)
def attend(
    queries: Floats,
    keys: Floats,
    values: Floats,
    context: Ints,
    starts: Ints,
    positions: Ints,
    scale: float,
    threads: int,
    out: Floats,
) -> None:
    """Each row reads the slots `context[start : start + position + 1]`."""
    rows, heads, _ = queries.shape
    group = heads // len(keys)
    for thread in prange(threads):
        weights = np.empty(len(context) + LANES, np.float32)
        # Taking tasks in turn shares long and short contexts evenly. One head's tasks are adjacent, for the cache.
        for task in range(thread, len(keys) * rows, threads):
            kv_head, row = task // rows, task % rows
            slots = context[starts[row] : starts[row] + positions[row] + 1]
            for head in range(kv_head * group, (kv_head + 1) * group):
                _score(queries[row, head], keys[kv_head], slots, scale, weights)
                _mix(values[kv_head], slots, weights, 1 / _exponentiate(weights, len(slots)), out[row, head])


@kernel(forceinline=True)
def _score(query: Floats, keys: Floats, slots: Ints, scale: float, scores: Floats) -> None:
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
def _exponentiate(scores: Floats, count: int) -> float:
    """Replace scores by the numerators of their softmax, and return the denominator."""
    for token in range(count, count + LANES):
        scores[token] = -np.inf
    highest = load(scores, 0)
    for token in range(LANES, count, LANES):
        highest = maximum(highest, load(scores, token))
    peak, running = splat(greatest(highest)), splat(0)
    for token in range(0, count, LANES):
        weights = exp(load(scores, token) - peak)
        store(scores, token, weights)
        running = running + weights
    return float(total(running))


@kernel(forceinline=True)
def _mix(values: Floats, slots: Ints, weights: Floats, scale: float, out: Floats) -> None:
    width = len(out)
    for strip in range(0, width, STRIP):
        v0 = v1 = v2 = v3 = splat(0)
        for token in range(len(slots)):
            at, weight = slots[token] * width + strip, splat(weights[token])
            v0, v1 = fma(weight, load(values, at), v0), fma(weight, load(values, at + LANES), v1)
            v2, v3 = fma(weight, load(values, at + 2 * LANES), v2), fma(weight, load(values, at + 3 * LANES), v3)
        for index, vector in enumerate((v0, v1, v2, v3)):
            store(out, strip + index * LANES, vector * splat(scale))
