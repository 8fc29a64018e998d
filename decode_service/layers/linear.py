"""Linear layers, each of which loads its own rank's shard of a weight.

They are split as in Megatron. A column-parallel layer gives each rank some of the outputs. The row-parallel layer that
follows takes just those as its inputs, so the ranks meet once, to sum its results.

A layer is called with its rows, and with the slot of each row's LoRA adapter unless none has one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from decode_service.checkpoint.layouts import ALL
from decode_service.kernels.interface import Activation, Kernels, LowRank, MatMul
from decode_service.layers.loader import Loader
from decode_service.layers.lora import Target
from decode_service.quantization.weight import QuantizedWeight, Weight, join_runs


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

    def __init__(
        self, kernels: Kernels, weights: Sequence[Weight], bias: Tensor | None = None, low_rank: LowRank | None = None
    ) -> None:
        self._low_rank = low_rank
        products = [on_its_inputs(kernels.matmul(weight), weight, kernels) for weight in join_runs(weights)]
        self._matmul = products[0] if len(products) == 1 else partial(_side_by_side, products)
        self._bias = None if bias is None else bias.to(kernels.device, kernels.activation_dtype)

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        out = self._matmul(x) if self._bias is None else self._matmul(x).add_(self._bias)
        if self._low_rank and adapters is not None:
            self._low_rank.add(x, out, adapters)
        return out


class ColumnParallelLinear(Linear):
    """Computes this rank's outputs of one or more layers that read the same input, in one product."""

    def __init__(self, loader: Loader, inputs: int, layers: Sequence[Sharded], *, has_bias: bool = False) -> None:
        bias = _load_bias(loader, layers) if has_bias else None
        low_rank = loader.adaptable([Target(name, size, inputs, own, ALL) for name, size, own in layers])
        super().__init__(loader.kernels, load_columns(loader, inputs, layers), bias, low_rank)


class ReplicatedLinear(ColumnParallelLinear):
    """Computes all outputs of a small layer, on every rank."""

    def __init__(self, loader: Loader, name: str, outputs: int, inputs: int) -> None:
        super().__init__(loader, inputs, [Sharded.of(name, outputs, range(outputs))])


class GatedLinear:
    """Computes this rank's part of `activation(gate(x)) * up(x)`, in one kernel where there is one for it."""

    def __init__(
        self, loader: Loader, inputs: int, gate_up: Sequence[Sharded], activation: Activation, *, has_bias: bool
    ) -> None:
        self._kernels, self._activation, self._fused = loader.kernels, activation, None
        is_plain = not (has_bias or loader.lora or loader.rounding or loader.weights.scheme)
        if is_plain and activation is Activation.SILU and loader.kernels.gated_matmul:
            halves = [loader.get(f"{name}.weight", size, inputs, part=(own,)) for name, size, own in gate_up]
            self._fused = loader.kernels.gated_matmul(torch.cat(halves))
        else:
            self._linear = ColumnParallelLinear(loader, inputs, gate_up, has_bias=has_bias)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self._fused(x) if self._fused else self._kernels.act_and_mul(self._linear(x, adapters), self._activation)


class RowParallelLinear(Linear):
    """Computes what this rank's inputs add to each output. The caller sums the ranks, so only the first adds a bias."""

    def __init__(self, loader: Loader, outputs: int, layer: Sharded, *, has_bias: bool = False) -> None:
        adds_bias = has_bias and not loader.tp_group.rank and f"{layer.name}.bias" in loader
        bias = loader.get(f"{layer.name}.bias", outputs) if adds_bias else None
        low_rank = loader.adaptable([Target(layer.name, outputs, layer.size, ALL, layer.own)])
        super().__init__(loader.kernels, [load_rows(loader, outputs, layer)], bias, low_rank)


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


def _side_by_side(products: Sequence[MatMul], x: Tensor) -> Tensor:
    return torch.cat([product(x) for product in products], 1)


def _load_bias(loader: Loader, layers: Sequence[Sharded]) -> Tensor:
    return torch.cat([loader.get(f"{name}.bias", size, part=(own,)) for name, size, own in layers])
