"""Gives a layer its place in the checkpoint, and all else that it is built from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.checkpoint.layouts import ALL, read_weight
from decode_service.checkpoint.weights import Weights
from decode_service.kernels.interface import Kernels, LowRank
from decode_service.layers.kv_pool import KVPool
from decode_service.layers.lora import LoraSlots, Target
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.quantization.weight import Weight


@dataclass(frozen=True)
class Loader:
    """Reads the tensors under one prefix. `loader / "mlp"` reads those of a module inside."""

    config: Any
    sizes: ModelDimensions  # Of the whole model, not of this rank's shard, and in this layer.
    weights: Weights
    pool: KVPool
    tp_group: TensorParallelGroup
    rounding: Callable[[Tensor], Weight] | None = None  # What --quantization does to a weight.
    lora: LoraSlots | None = None
    prefix: str = ""

    def __truediv__(self, module: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    @property
    def kernels(self) -> Kernels:
        return self.pool.kernels

    def layer(self, index: int) -> Self:
        """Return the loader of one of the model's layers."""
        return replace(self / "model.layers" / index, sizes=ModelDimensions.of(self.config, index))

    def get(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Tensor:
        """Read a tensor, which must have this shape, or only a part of it."""
        return self.weights.get(self.prefix + name, *shape, part=part)

    def vector(self, name: str, size: int, part: slice = ALL) -> Tensor:
        """Read a vector, or a part of it, to the device in float32."""
        return self.get(name, size, part=(part,)).to(self.kernels.device, torch.float32)

    def skip(self, *modules: str) -> None:
        """Let the checkpoint hold tensors of these modules, though the model has no use for them."""
        prefixes = tuple(f"{self.prefix}{module}." for module in modules)
        self.weights.unread -= {name for name in self.weights.unread if name.startswith(prefixes)}

    def weight(self, module: str, outputs: int, inputs: int, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """Read some of the rows and columns of a linear module, quantized if it is stored so."""
        return read_weight(self.weights, self.prefix + module, outputs, inputs, rows, columns)

    def rounded(self, weight: Weight) -> Weight:
        """Apply --quantization."""
        return self.rounding(weight) if self.rounding and isinstance(weight, Tensor) else weight

    def adaptable(self, targets: Sequence[Target]) -> LowRank | None:
        """Let adapters change these modules, which make up one product. Returns None if LoRA is off."""
        whole = [one._replace(module=self.prefix + one.module) for one in targets]
        return self.lora.attach(self.kernels, whole) if self.lora else None
