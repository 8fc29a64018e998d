"""Applies rotary position embedding, fused with the write to the KV pool."""

from numba import prange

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


@kernel(forceinline=True)
def _rotate(vector: Floats, cos: Floats, sin: Floats, out: Floats) -> None:
    half = len(cos)
    for index in range(half):
        out[index] = vector[index] * cos[index] - vector[half + index] * sin[index]
    for index in range(half):
        out[half + index] = vector[half + index] * cos[index] + vector[index] * sin[index]
    for index in range(2 * half, len(out)):
        out[index] = 0
