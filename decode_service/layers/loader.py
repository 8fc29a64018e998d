"""Gives a layer its place in the checkpoint, and all else that it is built from."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.checkpoint.weights import Weights
from decode_service.kernels.interface import Kernels
from decode_service.layers.kv_pool import KVPool
from decode_service.layers.parallel import TensorParallelGroup


@dataclass(frozen=True)
class Loader:
    """Reads the tensors under one prefix. `loader / "mlp"` reads those of a module inside."""

    config: Any
    sizes: ModelDimensions  # Of the whole model. The pool has those of this rank's shard.
    weights: Weights
    pool: KVPool
    tp_group: TensorParallelGroup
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
