"""The gated MLP."""

from typing import NamedTuple

from torch import Tensor

from decode_service.kernels.interface import Activation
from decode_service.layers.linear import GatedLinear, RowParallelLinear, Sharded, fused
from decode_service.layers.loader import Loader

# By their names in config.json.
ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU_TANH}


class Projections(NamedTuple):
    """What a checkpoint calls the modules of an MLP. The gate and the up may be the same one."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    def shard(self, loader: Loader, inner: int) -> tuple[list[Sharded], Sharded]:
        """Find this rank's part of the gate and the up, and of the down."""
        gate, up, down = (Sharded.of(name, inner, loader.tp_group.part(inner)) for name in self)
        return fused(self.gate, [gate, up]) if self.gate == self.up else [gate, up], down


USUAL_NAMES, NUMBERED_NAMES = Projections(), Projections(gate="w1", up="w3", down="w2")


class MLP:
    """Computes what this rank's part of the inner width adds to `down(activation(gate(x)) * up(x))`."""

    def __init__(
        self,
        loader: Loader,
        inner: int,
        activation: Activation,
        names: Projections = USUAL_NAMES,
        *,
        has_bias: bool = False,
    ) -> None:
        gate_up, down = names.shard(loader, inner)
        self._gated = GatedLinear(loader, loader.sizes.hidden, gate_up, activation, has_bias=has_bias)
        self._down = RowParallelLinear(loader, loader.sizes.hidden, down, has_bias=has_bias)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self._down(self._gated(x, adapters), adapters)
