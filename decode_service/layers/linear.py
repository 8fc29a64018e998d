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
        self._bias = None if bias is None else bias.to(kernels.device, kernels.activation_dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matmul(x) if self._bias is None else self._matmul(x).add_(self._bias)


class ColumnParallelLinear(Linear):
    """Computes this rank's outputs of one or more layers that read the same input, in one product."""

    def __init__(
        self, weights: Weights, kernels: Kernels, inputs: int, layers: Sequence[Sharded], *, has_bias: bool
    ) -> None:
        super().__init__(kernels, *_join(weights, inputs, layers, has_bias))


class GatedLinear:
    """Computes this rank's part of `silu(gate(x)) * up(x)`, in one kernel where there is one for it."""

    def __init__(
        self, weights: Weights, kernels: Kernels, inputs: int, gate: Sharded, up: Sharded, *, has_bias: bool
    ) -> None:
        weight, bias = _join(weights, inputs, [gate, up], has_bias)
        if not has_bias and (fused := kernels.gated_matmul(weight)):
            self._product = fused
        else:
            gate_up = Linear(kernels, weight, bias)
            self._product = lambda x: kernels.gated_silu(gate_up(x))

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)


class RowParallelLinear(Linear):
    """Computes what this rank's inputs add to each output. The caller sums the ranks, so only one `adds_bias`."""

    def __init__(self, weights: Weights, kernels: Kernels, outputs: int, layer: Sharded, *, adds_bias: bool) -> None:
        name, size, own = layer
        weight = weights.get(f"{name}.weight", outputs, size)[:, own].contiguous()
        bias = weights.get(f"{name}.bias", outputs) if adds_bias and f"{name}.bias" in weights else None
        super().__init__(kernels, weight, bias)


def _join(weights: Weights, inputs: int, layers: Sequence[Sharded], has_bias: bool) -> tuple[Tensor, Tensor | None]:
    """Load this rank's outputs of several layers, as one weight and one bias."""
    weight = torch.cat([weights.get(f"{name}.weight", size, inputs)[own] for name, size, own in layers])
    bias = torch.cat([weights.get(f"{name}.bias", size)[own] for name, size, own in layers]) if has_bias else None
    return weight, bias
