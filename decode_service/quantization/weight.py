"""The one form that every quantized layout is read into, and from which each set of kernels packs its own.

A weight's inputs come in groups, of which only the last may be short. Each output has a scale and a zero point for each
group, and an entry's value is `(code - zero) * scale`. A scale for a whole tensor or for a block is simply repeated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import groupby
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_GROUP_UNIT = 32  # Kernels are fastest on groups of a multiple of this.


class Code(IntEnum):
    """What the bits of a code mean. The two that are floats have zero points of 0."""

    UINT8 = 0
    UINT4 = 1
    E4M3 = 2  # FP8
    E2M1 = 3  # FP4

    @property
    def bits(self) -> int:
        return 8 if self in (Code.UINT8, Code.E4M3) else 4


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight, or a stack of them. Until kernels have packed it, a code of four bits also takes a byte."""

    code: Code
    codes: Tensor  # [..., output, input], in uint8.
    scales: Tensor  # [..., output, group], in float32.
    zeros: Tensor  # The same, in uint8.
    group: int
    order: Tensor | None = None  # The input that each column multiplies, unless it is its own. -1 stands for a zero.

    @classmethod
    def of(cls, code: Code, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor) -> Self:
        """Make a weight in which `groups` has the group of each input.

        Inputs that are out of order, or a first group that a rank's shard has cut, are sorted into groups of one size.
        """
        used, groups, counts = groups.unique(return_inverse=True, return_counts=True)
        scales, zeros, size = scales[:, used], zeros[:, used], int(counts.max())
        if torch.equal(groups, torch.arange(len(groups)) // size):
            return cls(code, codes, scales, zeros, size)
        size += -size % _GROUP_UNIT
        order = torch.full([len(used), size], -1)
        order[torch.arange(size) < counts[:, None]] = groups.argsort(stable=True)
        return cls(code, codes[:, order.flatten()], scales, zeros, size, order.flatten())

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """Compute the values of the columns, in float32."""
        if self.code is Code.E4M3:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.code is Code.E2M1:
            values = self.scales.new_tensor([*_E2M1, *(-value for value in _E2M1)])[self.codes.int()]
        else:
            values = self.codes.float() - self._spread(self.zeros)
        return values * self._spread(self.scales)

    def packed_bytes(self) -> Tensor:
        """Return the codes with no bits to spare. Of two that share a byte, the even input's has the low bits."""
        if self.code.bits == 8:
            return self.codes
        even = functional.pad(self.codes, (0, self.shape[-1] % 2))
        return even[..., ::2] | even[..., 1::2] << 4

    def to(self, device: torch.device) -> Self:
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), zeros=self.zeros.to(device))

    def _spread(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group, -1)[..., : self.shape[-1]]


Weight = Tensor | QuantizedWeight


def are_alike(weights: Sequence[Weight]) -> bool:
    """Tell whether one product can take all of these weights, so that they may be joined or stacked."""
    return all(_form(weight) == _form(weights[0]) for weight in weights[1:])


def join(weights: Sequence[Weight], *, stacks: bool = False) -> Weight:
    """Put the outputs of weights that are alike end to end, or stack the weights."""
    combine = torch.stack if stacks else torch.cat
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return combine([weight for weight in weights if isinstance(weight, Tensor)])
    codes, scales, zeros = (combine([getattr(one, part) for one in quantized]) for part in ("codes", "scales", "zeros"))
    return replace(quantized[0], codes=codes, scales=scales, zeros=zeros)


def join_runs(weights: Sequence[Weight]) -> list[Weight]:
    """Join each run of weights that are alike."""
    runs = ([*run] for _, run in groupby(weights, _form))
    return [join(run) if len(run) > 1 else run[0] for run in runs]


def _form(weight: Weight) -> object:
    if isinstance(weight, Tensor):
        return None
    return weight.code, weight.group, None if weight.order is None else weight.order.tolist()
