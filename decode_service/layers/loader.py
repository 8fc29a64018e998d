"""Gives a layer its place in the checkpoint, and all else that it is built from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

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
    sizes: ModelDimensions  # Of the whole model. The pool has those of this rank's shard.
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

    def get(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Tensor:
        """Read a tensor, which must have this shape, or only a part of it."""
        return self.weights.get(self.prefix + name, *shape, part=part)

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
