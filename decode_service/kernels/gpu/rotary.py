"""Applies rotary position embedding, fused with the write to the KV pool. A row with a negative slot writes nothing."""

import triton
import triton.language as tl
from torch import Tensor


def rotate_and_store(qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    (rows, total, size), kv_heads = qkv.shape, len(keys)
    queries = qkv.new_empty(rows, total - 2 * kv_heads, size)
    group = queries.shape[1] // kv_heads
    sizes = kv_heads, group, size // 2, triton.next_power_of_2(group), triton.next_power_of_2(size // 2)
    _rotate_and_store[rows, kv_heads](qkv, cos, sin, slots, keys, values, queries, keys.shape[1], *sizes, num_warps=1)
    return queries


@triton.jit(do_not_specialize=["capacity"])
def _rotate_and_store(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    capacity: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """Rotate one row's key for one KV head, with that head's group of queries, and store the key and its value."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    members, pairs = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    size, heads, inside = 2 * HALF, KV_HEADS * GROUP, pairs < HALF
    cosines, sines = tl.load(cos + row * HALF + pairs, inside, 0), tl.load(sin + row * HALF + pairs, inside, 0)
    source = qkv + row * (heads + 2 * KV_HEADS) * size + pairs

    at = (kv_head * GROUP + members) * size
    _rotate(source + at, queries + row * heads * size + at + pairs, cosines, sines, inside & (members < GROUP), HALF)

    slot = tl.load(slots + row)
    at, inside = (kv_head * capacity + slot) * size + pairs, inside & (slot >= 0)
    _rotate(source + (heads + kv_head) * size, keys + at, cosines, sines, inside, HALF)
    source += (heads + KV_HEADS + kv_head) * size
    tl.store(values + at, tl.load(source, inside), inside)
    tl.store(values + at + HALF, tl.load(source + HALF, inside), inside)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, cos: tl.tensor, sin: tl.tensor, inside: tl.tensor, HALF: tl.constexpr
) -> None:
    low, high = tl.load(source, inside, 0).to(tl.float32), tl.load(source + HALF, inside, 0).to(tl.float32)
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)
