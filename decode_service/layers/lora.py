"""Keeps LoRA adapters in a few slots on the device. Each row of a pass names a slot, so one pass serves several."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from decode_service.config import LoraConfig
from decode_service.kernels.interface import Kernels, LowRank
from guiderail_shared.jit import Ints


class Target(NamedTuple):
    """A module that an adapter may change, its size, and which of its outputs and inputs this rank has."""

    module: str
    outputs: int
    inputs: int
    rows: slice
    columns: slice

    @property
    def own_shape(self) -> tuple[int, int]:
        return len(range(self.outputs)[self.rows]), len(range(self.inputs)[self.columns])


class LoraSlots:
    """The slots of all of a model's linear layers, which attach themselves as they are loaded."""

    def __init__(self, config: LoraConfig) -> None:
        self._config, self._held = config, np.zeros(config.max_loras, np.int32)
        self._layers: list[tuple[LowRank, Sequence[Target]]] = []

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each module that an adapter may change."""
        return {one.module: (one.outputs, one.inputs) for _, targets in self._layers for one in targets}

    def attach(self, kernels: Kernels, targets: Sequence[Target]) -> LowRank:
        """Make the slots of one product, whose outputs are those of these modules."""
        widths, inputs = [one.own_shape[0] for one in targets], targets[0].own_shape[1]
        low_rank = kernels.low_rank(self._config.max_loras, self._config.max_lora_rank, inputs, widths)
        self._layers.append((low_rank, targets))
        return low_rank

    def hold(self, resident: Ints) -> None:
        """Load each of these adapters into its slot, unless it is there."""
        for index, adapter in enumerate(resident.tolist()):
            if adapter not in (0, self._held[index]):
                self._held[index] = 0  # In case loading fails halfway.
                self._load(index + 1, adapter)
                self._held[index] = adapter

    def _load(self, slot: int, adapter: int) -> None:
        tensors = load_file(self._config.path_of(adapter))
        for low_rank, targets in self._layers:
            for part, (module, outputs, inputs, rows, columns) in enumerate(targets):
                a, b = (
                    tensors.get(f"{module}.a", torch.empty(0, inputs)),
                    tensors.get(f"{module}.b", torch.empty(outputs, 0)),
                )
                low_rank.store(slot, part, a[:, columns], b[rows])
