"""Linear layers, each of which loads its own rank's shard of a weight.

They are split as in Megatron. A column-parallel layer gives each rank some of the outputs. The row-parallel layer that
follows takes just those as its inputs, so the ranks meet once, to sum its results.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from decode_service.checkpoint.weights import Weights
from decode_service.kernels.interface import Kernels


class Sharded(NamedTuple):
    """A layer of the checkpoint, the size of the dimension along which it is split, and this rank's part of that."""

    name: str
    size: int
    own: slice

    @classmethod
    def of(cls, name: str, count: int, own: range, unit: int = 1) -> "Sharded":
        """Describe a dimension that is split by `count` whole units, such as heads."""
        return cls(name, count * unit, slice(own.start * unit, own.stop * unit))


class Linear:
    """Computes `x @ weight.T + bias` with the kernels' own matrix product."""

    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None) -> None:
        self._matmul = kernels.matmul(weight)
        self._bias = None if bias is None else bias.to(kernels.device, kernels.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matmul(x) if self._bias is None else self._matmul(x).add_(self._bias)


class ColumnParallelLinear(Linear):
    """Computes this rank's outputs of one or more layers that read the same input, in one product."""

    def __init__(
        self, weights: Weights, kernels: Kernels, inputs: int, layers: Sequence[Sharded], *, has_bias: bool
    ) -> None:
        weight = torch.cat([weights.get(f"{name}.weight", size, inputs)[own] for name, size, own in layers])
        bias = torch.cat([weights.get(f"{name}.bias", size)[own] for name, size, own in layers]) if has_bias else None
        super().__init__(kernels, weight, bias)


class RowParallelLinear(Linear):
    """Computes what this rank's inputs add to each output. The caller sums the ranks, so only one `adds_bias`."""

    def __init__(self, weights: Weights, kernels: Kernels, outputs: int, layer: Sharded, *, adds_bias: bool) -> None:
        name, size, own = layer
        weight = weights.get(f"{name}.weight", outputs, size)[:, own].contiguous()
        bias = weights.get(f"{name}.bias", outputs) if adds_bias and f"{name}.bias" in weights else None
        super().__init__(kernels, weight, bias)
