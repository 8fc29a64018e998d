"""Applies repetition, presence and frequency penalties and `logit_bias` to logits, on the host or on a device."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from decode_service.engine.sampling import LogitAdjustments
from decode_service.models.staging import upload


def apply_penalties(logits: Tensor, by_row: Mapping[int, LogitAdjustments]) -> None:
    """Adjust some rows of `[row, token]` logits, in place."""
    owners = np.repeat(np.array([*by_row], np.int32), [len(one.tokens) for one in by_row.values()])
    joined = map(np.concatenate, zip(*by_row.values(), strict=True))
    rows, tokens, penalties, offsets = upload([owners, *joined], logits.device)
    values = logits[rows, tokens]
    logits[rows, tokens] = values * torch.where(values > 0, 1 / penalties, penalties) + offsets
