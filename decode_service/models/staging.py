"""Moves small arrays between the host and a device without ever waiting for it.

Torch keeps a pinned block from being used again until the copies that involve it have finished.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decode_service.batch import ForwardBatch
from decode_service.kernels.interface import Scans
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.kv_pool import KVPool
from guiderail_shared.jit import Ints

_ALIGNMENT = 4  # In words. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.


def upload(arrays: Sequence[NDArray[Any]], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """Send arrays of 32-bit numbers in one copy. In `into`, an array's place depends on the sizes before it."""
    if into is None and device.type == "cpu":
        return [torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array) for array in arrays]
    *starts, end = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays), initial=0)
    pinned = torch.empty(end, dtype=torch.int32, pin_memory=device.type == "cuda")
    words = pinned.numpy()
    for array, start in zip(arrays, starts, strict=True):
        words[start : start + array.size] = array.reshape(-1).view(np.int32)
    there = pinned.to(device, non_blocking=True) if into is None else into[:end].copy_(pinned, non_blocking=True)
    views = (there[start : start + array.size].view(array.shape) for array, start in zip(arrays, starts, strict=True))
    return [
        view.view(torch.float32) if array.dtype == np.float32 else view
        for array, view in zip(arrays, views, strict=True)
    ]


def download(tensor: Tensor) -> Tensor:
    """Start copying a tensor to the host. The copy may be read once the device has got this far."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return pinned.copy_(tensor, non_blocking=True)


class DeviceTable:
    """A device's copy of a large array, which is sent only the entries that change."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=torch.int32, device=device)

    def update(self, array: Ints, changed: Ints) -> Tensor:
        """Copy an array's entries at these indexes."""
        if len(changed):
            indexes, values = upload([changed, array[changed]], self.tensor.device)
            self.tensor[indexes] = values
        return self.tensor


def stage(
    batch: ForwardBatch, pool: KVPool, page_table: DeviceTable | None = None, into: Tensor | None = None
) -> tuple[ModelInputs, Tensor]:
    """Put a batch on the pool's device. Returns the model's inputs, and the rows that need logits.

    Without a `page_table` there, the batch's own is sent whole. `into` is a graph's buffer.
    """
    device, (context, *metadata) = pool.kernels.device, pool.attention_metadata(batch)
    table = page_table.update(context, batch.changed) if page_table else upload([context], device)[0]
    scans, replayed = pool.states.metadata(batch, is_padded=into is not None)
    arrays = batch.tokens, batch.positions, batch.slots, *scans, *metadata, batch.adapters, batch.wanted
    tokens, positions, slots, *staged, adapters, wanted = upload(arrays, device, into)
    inputs = ModelInputs(tokens, positions, slots, [table, *staged[len(scans) :]], adapters if len(adapters) else None)
    return inputs._replace(scans=Scans(staged[0], staged[1], replayed)) if scans else inputs, wanted
