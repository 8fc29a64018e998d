"""Applies rotary position embedding, fused with the write to the KV pool."""

import numpy as np
from numba import prange

from decode_service.kernels.cpu.bfloat16 import narrow
from decode_service.kernels.cpu.simd import LANES, load, store
from guiderail_shared.jit import Floats, Ints, kernel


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


@kernel(parallel=True)
def rotate_and_store_pairs(
    qkv: Floats, cos: Floats, sin: Floats, slots: Ints, keys: Ints, values: Ints, queries: Floats
) -> None:
    """Do as `rotate_and_store`, for a pool of bfloat16 pairs."""
    for row in prange(len(qkv)):
        wide = np.zeros(queries.shape[2], np.float32)
        _rotate_row(qkv[row], cos[row], sin[row], slots[row], keys, values, queries[row], wide)


@kernel(_nrt=False)
def _rotate_row(
    qkv: Floats, cos: Floats, sin: Floats, slot: int, keys: Ints, values: Ints, queries: Floats, wide: Floats
) -> None:
    """Rotate and store one row. A key or value passes through `wide`, which pads it with zeros."""
    heads, (kv_heads, slots, pairs) = len(queries), keys.shape
    for head in range(heads):
        _rotate(qkv[head], cos, sin, queries[head])
    for head in range(kv_heads):
        _rotate(qkv[heads + head], cos, sin, wide)
        _store_pairs(wide, keys, (head * slots + slot) * pairs)
        for index in range(qkv.shape[1]):
            wide[index] = qkv[heads + kv_heads + head, index]
        _store_pairs(wide, values, (head * slots + slot) * pairs)


@kernel(forceinline=True)
def _store_pairs(wide: Floats, pool: Ints, at: int) -> None:
    for index in range(0, len(wide), 2 * LANES):
        store(pool, at + index // 2, narrow(load(wide, index), load(wide, index + LANES)))


@kernel(forceinline=True)
def _rotate(vector: Floats, cos: Floats, sin: Floats, out: Floats) -> None:
    half = len(cos)
    whole = half - half % LANES
    for index in range(0, whole, LANES):
        low, high, cosine, sine = load(vector, index), load(vector, half + index), load(cos, index), load(sin, index)
        store(out, index, low * cosine - high * sine)
        store(out, half + index, high * cosine + low * sine)
    for index in range(whole, half):
        out[index] = vector[index] * cos[index] - vector[half + index] * sin[index]
        out[half + index] = vector[half + index] * cos[index] + vector[index] * sin[index]
    for index in range(2 * half, len(out)):
        out[index] = vector[index] if index < len(vector) else 0
