"""Linear layers, each of which loads its own rank's shard of a weight.

They are split as in Megatron. A column-parallel layer gives each rank some of the outputs. The row-parallel layer that
follows takes just those as its inputs, so the ranks meet once, to sum its results.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from decode_service.kernels.interface import Activation, Kernels
from decode_service.layers.loader import Loader
from decode_service.quantization.weight import QuantizedWeight, Weight, are_alike, join


class Sharded(NamedTuple):
    """A layer of the checkpoint, the size of the dimension along which it is split, and this rank's part of that."""

    name: str
    size: int
    own: slice

    @classmethod
    def of(cls, name: str, count: int, own: range, unit: int = 1) -> "Sharded":
        """Describe a dimension that is split by `count` whole units, such as heads."""
        return cls(name, count * unit, slice(own.start * unit, own.stop * unit))


def fused(name: str, layers: Sequence[Sharded]) -> list[Sharded]:
    """Describe the same layers in a checkpoint that stores their outputs end to end, under one name."""
    *starts, size = accumulate((layer.size for layer in layers), initial=0)
    return [
        Sharded(name, size, slice(start + layer.own.start, start + layer.own.stop))
        for start, layer in zip(starts, layers, strict=True)
    ]


class Linear:
    """Computes `x @ weight.T + bias` with the kernels' own matrix product, for weights whose outputs go end to end."""

    def __init__(self, kernels: Kernels, weights: Sequence[Weight], bias: Tensor | None = None) -> None:
        weights = [join(weights)] if len(weights) > 1 and are_alike(weights) else weights
        products = [on_its_inputs(kernels.matmul(weight), weight, kernels) for weight in weights]
        self._matmul = products[0] if len(products) == 1 else lambda x: torch.cat([one(x) for one in products], 1)
        self._bias = None if bias is None else bias.to(kernels.device, kernels.activation_dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matmul(x) if self._bias is None else self._matmul(x).add_(self._bias)


class ColumnParallelLinear(Linear):
    """Computes this rank's outputs of one or more layers that read the same input, in one product."""

    def __init__(self, loader: Loader, inputs: int, layers: Sequence[Sharded], *, has_bias: bool = False) -> None:
        bias = _load_bias(loader, layers) if has_bias else None
        super().__init__(loader.kernels, load_columns(loader, inputs, layers), bias)


class GatedLinear:
    """Computes this rank's part of `activation(gate(x)) * up(x)`, in one kernel where there is one for it."""

    def __init__(
        self, loader: Loader, inputs: int, gate_up: Sequence[Sharded], activation: Activation, *, has_bias: bool
    ) -> None:
        kernels, weights = loader.kernels, load_columns(loader, inputs, gate_up)
        fuses = activation is Activation.SILU and not has_bias and are_alike(weights)
        weights = [join(weights)] if fuses else weights
        if fuses and isinstance(weights[0], Tensor) and (product := kernels.gated_matmul(weights[0])):
            self._product = product
        else:
            linear = Linear(kernels, weights, _load_bias(loader, gate_up) if has_bias else None)
            self._product = lambda x: kernels.act_and_mul(linear(x), activation)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)


class RowParallelLinear(Linear):
    """Computes what this rank's inputs add to each output. The caller sums the ranks, so only the first adds a bias."""

    def __init__(self, loader: Loader, outputs: int, layer: Sharded, *, has_bias: bool = False) -> None:
        adds_bias = has_bias and not loader.tp_group.rank and f"{layer.name}.bias" in loader
        bias = loader.get(f"{layer.name}.bias", outputs) if adds_bias else None
        super().__init__(loader.kernels, [load_rows(loader, outputs, layer)], bias)


def load_columns(loader: Loader, inputs: int, layers: Sequence[Sharded]) -> list[Weight]:
    """Load the weights of several layers for this rank's outputs."""
    return [loader.rounded(loader.weight(name, size, inputs, rows=own)) for name, size, own in layers]


def load_rows(loader: Loader, outputs: int, layer: Sharded) -> Weight:
    """Load a layer's weight for this rank's inputs."""
    return loader.rounded(loader.weight(layer.name, outputs, layer.size, columns=layer.own))


def on_its_inputs(product: Callable[..., Tensor], weight: Weight, kernels: Kernels) -> Callable[..., Tensor]:
    """Have a weight's product get its inputs in the order of its columns."""
    if not isinstance(weight, QuantizedWeight) or weight.order is None:
        return product
    order = (weight.order + 1).to(kernels.device)
    return lambda x, *ends: product(functional.pad(x, (1, 0)).index_select(1, order), *ends)


def _load_bias(loader: Loader, layers: Sequence[Sharded]) -> Tensor:
    return torch.cat([loader.get(f"{name}.bias", size, part=(own,)) for name, size, own in layers])
