"""Rotary position embedding: the angles by which each position turns queries and keys."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from decode_service.layers.loader import Loader


class Rotation(NamedTuple):
    """What turns the rows of one pass. Each is `[row, pair]`."""

    cos: Tensor
    sin: Tensor


class RotaryEmbedding:
    """One setting of RoPE. Layers that share the object share its work in a pass."""

    def __init__(self, frequencies: Tensor, scale: float = 1) -> None:
        self._frequencies, self._scale = frequencies, scale

    @classmethod
    def of(cls, loader: Loader, layer_type: str | None = None) -> "RotaryEmbedding":
        """Read the model's RoPE or, where they differ, that of one type of layer."""
        config, size = loader.config, int(loader.sizes.head * loader.sizes.rotary_share)
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if parameters["rope_type"] == "default":
            frequencies, scale = 1 / parameters["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=layer_type)
        return cls(frequencies.to(loader.kernels.device), scale)

    @classmethod
    def still(cls, loader: Loader) -> "RotaryEmbedding":
        """Make one that turns nothing, for layers with no position embedding."""
        return cls(torch.zeros(loader.sizes.rotary_pairs, device=loader.kernels.device))

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self._frequencies
        return Rotation(angles.cos() * self._scale, angles.sin() * self._scale)


Rotate = Callable[[RotaryEmbedding], Rotation]  # For the rows of one pass.
