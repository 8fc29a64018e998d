"""Sizes the attention kernels' blocks for a model and a card. One that outgrows shared memory cannot be launched."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton

_FEWEST = 16  # What `tl.dot` needs in each dimension.
_BLOCK_BYTES = 16 << 10  # Of keys, in one turn of the inner loop.


class Card(NamedTuple):
    """The properties of a GPU that decide the kernels' blocks."""

    processors: int
    capability: int  # Such as 75 for a T4.
    shared_bytes: int  # For one block.


class Blocks(NamedTuple):
    """How one kernel is launched. A *lane* is one query head of one row."""

    lanes: int
    keys: int  # In one turn of the inner loop.
    warps: int
    stages: int


# The fastest that were timed on an H200.
_NARROW, _WIDE, _HOPPER_TILE = Blocks(16, 64, 4, 2), Blocks(64, 64, 4, 3), Blocks(128, 128, 8, 5)


class Shape(NamedTuple):
    """The blocks of each kind of attention, for one model on one card."""

    group: int  # Query heads for each KV head.
    padded: int  # A head's size, as a power of two.
    narrow: Blocks  # For a task such as one decoding row.
    wide: Blocks  # For one such as a prefix that many rows share.
    tile: Blocks  # For a prompt.
    processors: int  # For each KV head.

    @property
    def rows(self) -> tuple[int, int, int]:
        """The most rows of a narrow task, a wide one and a tile."""
        return self.narrow.lanes // self.group, self.wide.lanes // self.group, self.tile.lanes // self.group


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter.
        return Card(4, 90, 227 << 10)
    found: Any = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, 10 * found.major + found.minor, found.shared_memory_per_block_optin)


@cache
def shape_of(heads: int, kv_heads: int, head: int, dtype: torch.dtype, device: torch.device) -> Shape:
    """Choose the fastest blocks that fit: first the keys of a turn are halved, and then the lanes."""
    card, group = card_of(device), heads // kv_heads
    fewest, padded = (max(triton.next_power_of_2(count), _FEWEST) for count in (group, head))
    lanes, keys = max(fewest, _WIDE.lanes), min(max(_BLOCK_BYTES // (padded * dtype.itemsize), _FEWEST), _WIDE.keys)
    # Before sm_80, Triton multiplies without tensor cores, and stages the operands as float32.
    itemsize = dtype.itemsize if card.capability >= 80 else 4
    # Shared memory holds the queries, a turn's keys and values, and its weights. Three stages hold the keys and values
    # twice only on sm_90 and sm_100, which have room to spare.
    while itemsize * ((lanes + 2 * keys) * padded + lanes * keys) > card.shared_bytes:
        if keys > _FEWEST:
            keys //= 2
        elif lanes > fewest:
            lanes //= 2
        else:
            break  # The sum is an upper bound, so the launch may yet succeed. The check at start-up tells.
    narrow, wide = _NARROW._replace(lanes=fewest, keys=keys), _WIDE._replace(lanes=lanes, keys=keys)
    is_roomy = card.capability == 90 and dtype.itemsize == 2 and padded <= 128 and fewest <= _HOPPER_TILE.lanes
    return Shape(
        group, padded, narrow, wide, _HOPPER_TILE if is_roomy else wide, triton.cdiv(card.processors, kv_heads)
    )
