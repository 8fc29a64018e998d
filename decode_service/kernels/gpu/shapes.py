"""Sizes the attention kernel's blocks for a model and a card. One that outgrows shared memory cannot be launched."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton

_FEWEST = 16  # What `tl.dot` needs in each dimension.
_WIDE_LANES = 64
_BLOCK_BYTES = 16 << 10  # Of keys, in one turn of the inner loop.


class Card(NamedTuple):
    """The properties of a GPU that decide the kernel's blocks."""

    processors: int
    capability: int  # Such as 75 for a T4.
    shared_bytes: int  # For one block.


class Shape(NamedTuple):
    """The attention kernel's block sizes. `splits` is about how many tasks for each KV head fill the card."""

    group: int  # Query heads for each KV head.
    padded: int  # A head's size, as a power of two.
    lanes: tuple[int, int]  # Of narrow tasks, such as one decoding row, and of wide ones.
    block: int  # Keys in one turn of the inner loop.
    splits: int

    @property
    def most_rows(self) -> int:
        """The most rows that one task can have."""
        return self.lanes[1] // self.group


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter.
        return Card(4, 90, 227 << 10)
    found: Any = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, 10 * found.major + found.minor, found.shared_memory_per_block_optin)


@cache
def shape_of(heads: int, kv_heads: int, head: int, dtype: torch.dtype, device: torch.device) -> Shape:
    """Choose the fastest blocks that fit: first the keys of a turn are halved, and then the lanes."""
    card, group = card_of(device), heads // kv_heads
    narrow, padded = (max(triton.next_power_of_2(count), _FEWEST) for count in (group, head))
    wide, block = max(narrow, _WIDE_LANES), min(max(_BLOCK_BYTES // (padded * dtype.itemsize), _FEWEST), 64)
    # Before sm_80, Triton multiplies without tensor cores, and stages the operands as float32.
    itemsize = dtype.itemsize if card.capability >= 80 else 4
    # Shared memory holds the queries, a turn's keys and values, and its weights.
    while itemsize * ((wide + 2 * block) * padded + wide * block) > card.shared_bytes:
        if block > _FEWEST:
            block //= 2
        elif wide > narrow:
            wide //= 2
        else:
            break  # The sum is an upper bound, so the launch may yet succeed. The check at start-up tells.
    return Shape(group, padded, (narrow, wide), block, triton.cdiv(4 * card.processors, kv_heads))
