"""Applies rotary position embedding, fused with the write to the KV pool. A row with a negative slot writes nothing."""

import triton
import triton.language as tl
from torch import Tensor

from decode_service.kernels.interface import FP8_GREATEST

_FP8_GREATEST = tl.constexpr(FP8_GREATEST)


def rotate_and_store(qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    (rows, total, size), kv_heads = qkv.shape, len(keys)
    queries = qkv.new_empty(rows, total - 2 * kv_heads, size)
    group, pairs = queries.shape[1] // kv_heads, cos.shape[1]
    sizes = kv_heads, group, size // 2, pairs, triton.next_power_of_2(group), triton.next_power_of_2(size // 2)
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
    PAIRS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """Rotate one row's key for one KV head, with that head's group of queries, and store the key and its value.

    Beyond the `PAIRS` that turn, the rest of a head is paired in the same way, and turned by no angle.
    """
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    members, pairs = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    size, heads, inside, turns = 2 * HALF, KV_HEADS * GROUP, pairs < HALF, pairs < PAIRS
    cosines, sines = tl.load(cos + row * PAIRS + pairs, turns, 1), tl.load(sin + row * PAIRS + pairs, turns, 0)
    low, high = pairs, pairs + HALF
    if PAIRS < HALF:
        low, high = tl.where(turns, low, low + PAIRS), tl.where(turns, low + PAIRS, high)
    source = qkv + row * (heads + 2 * KV_HEADS) * size

    at = (kv_head * GROUP + members) * size
    _rotate(source + at, queries + row * heads * size + at, low, high, cosines, sines, inside & (members < GROUP))

    slot = tl.load(slots + row)
    at, inside = (kv_head * capacity + slot) * size, inside & (slot >= 0)
    _rotate(source + (heads + kv_head) * size, keys + at, low, high, cosines, sines, inside)
    source += (heads + KV_HEADS + kv_head) * size
    _store(values + at + low, tl.load(source + low, inside), inside)
    _store(values + at + high, tl.load(source + high, inside), inside)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    inside: tl.tensor,
) -> None:
    first, second = tl.load(source + low, inside, 0).to(tl.float32), tl.load(source + high, inside, 0).to(tl.float32)
    _store(target + low, first * cos - second * sin, inside)
    _store(target + high, second * cos + first * sin, inside)


@triton.jit
def _store(places: tl.tensor, numbers: tl.tensor, inside: tl.tensor) -> None:
    if places.dtype.element_ty.is_fp8():
        numbers = tl.clamp(numbers.to(tl.float32), -_FP8_GREATEST, _FP8_GREATEST)
    tl.store(places, numbers, inside)
