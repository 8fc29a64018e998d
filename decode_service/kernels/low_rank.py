"""Adds LoRA terms with dense products alone, which a card runs at full speed and a graph can replay.

Every row is multiplied by the A of every slot. All but its own slot's results are then set to zero, and one product
with all the Bs adds the rest. So the work grows with slots times rank, whichever adapters a step has.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


class MaskedLowRank:
    """Implements `LowRank` in plain torch."""

    def __init__(
        self, slots: int, rank: int, inputs: int, widths: Sequence[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._widths, self._a = list(widths), torch.zeros(len(widths), slots, rank, inputs, device=device, dtype=dtype)
        self._bs = [self._a.new_zeros(slots, rank, width) for width in widths]
        self._owners = torch.arange(1, slots + 1, device=device).repeat_interleave(rank).repeat(len(widths))

    def store(self, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        for room, values in ((self._a[part, slot - 1], a), (self._bs[part][slot - 1], b.T)):
            room.zero_()[: len(a)].copy_(values)

    def add(self, x: Tensor, out: Tensor, slots: Tensor) -> None:
        # Multiplying by a mask would let one adapter's overflow into another's rows.
        shrunk = functional.linear(x, self._a.flatten(0, 2)).masked_fill_(self._owners != slots[:, None], 0)
        for part, own, b in zip(out.split(self._widths, 1), shrunk.chunk(len(self._bs), 1), self._bs, strict=True):
            part.addmm_(own, b.flatten(0, 1))
