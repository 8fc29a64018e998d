"""Widens logits and adds `logit_bias` to them, on the host or on a device."""

import torch
from torch import Tensor

from decode_service.engine.sampling import Biases
from decode_service.models.staging import upload


def in_float32(logits: Tensor) -> Tensor:
    """Widen logits, since 16 bits would round a small penalty away. The gaps that align the rows are kept."""
    if logits.dtype == torch.float32:
        return logits
    return logits.new_empty(len(logits), logits.stride(0), dtype=torch.float32)[:, : logits.shape[1]].copy_(logits)


def apply_biases(logits: Tensor, biases: Biases) -> None:
    """Add offsets to some of `[row, token]` logits, in place."""
    rows, tokens, offsets = upload(biases, logits.device)
    logits[rows, tokens] += offsets
