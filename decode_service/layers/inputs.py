"""What the layers of one pass are given, besides the output of the layer before."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from decode_service.kernels.interface import Scans


class ModelInputs(NamedTuple):
    """A batch on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    attention_metadata: Sequence[Tensor]  # Which slots each row reads, in the form that the kernels want.
    adapters: Tensor | None = None  # Each row's LoRA slot, unless none has one.
    scans: Scans | None = None  # If the model is recurrent.
