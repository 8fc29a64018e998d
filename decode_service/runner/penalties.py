"""Applies repetition, presence and frequency penalties and `logit_bias` to logits, on the host or on a device."""

import numpy as np
import torch
from torch import Tensor

from decode_service.engine.sampling import Biases, Penalties
from decode_service.models.staging import upload

_MOST_INDEXES = 1 << 21  # That are gathered at once. Each takes about 30 bytes on the way.


def in_float32(logits: Tensor) -> Tensor:
    """Widen logits, since 16 bits would round a small penalty away. The gaps that align the rows are kept."""
    if logits.dtype == torch.float32:
        return logits
    return logits.new_empty(len(logits), logits.stride(0), dtype=torch.float32)[:, : logits.shape[1]].copy_(logits)


def apply_penalties(logits: Tensor, history: Tensor, penalties: Penalties) -> None:
    """Penalize some rows of `[row, token]` logits, in place. `history` is that of `penalties`, beside the logits.

    A token that has occurred has its logit divided by the repetition penalty, or multiplied by it if negative. One that
    is in the reply then loses the presence penalty once, and the frequency penalty for each time.
    """
    starts, replies, ends = penalties.spans.T
    is_repeated, is_counted = penalties.strengths[:, 0] != 1, penalties.strengths[:, 1:].any(1)
    widths, reply_widths = (ends - starts) * is_repeated, (ends - replies) * is_counted
    # Rows are padded to the longest in their group, so one long request must not be grouped with all the others.
    order, end_of_group = np.argsort(-np.maximum(widths, reply_widths)), 0
    arrays = upload([penalties.rows[order], penalties.spans[order], penalties.strengths[order]], logits.device)
    while (first := end_of_group) < len(order):
        end_of_group += max(_MOST_INDEXES // int(max(widths[order[first]], reply_widths[order[first]], 1)), 1)
        longest, longest_reply = (int(own[order[first:end_of_group]].max()) for own in (widths, reply_widths))
        rows, spans, strengths = (array[first:end_of_group] for array in arrays)
        (start, reply, end), (repetition, presence, frequency) = spans.split(1, 1), strengths.split(1, 1)
        own = logits[rows]
        if longest:
            tokens, _ = _tokens_between(history, start, end, longest)
            values = own.gather(1, tokens)
            own.scatter_(1, tokens, torch.where(values > 0, values / repetition, values * repetition))
        if longest_reply:
            tokens, is_inside = _tokens_between(history, reply, end, longest_reply)
            own.scatter_(1, tokens, own.gather(1, tokens) - presence * is_inside[:, :1])
            own.scatter_add_(1, tokens, -frequency * is_inside)
        logits[rows] = own


def apply_biases(logits: Tensor, biases: Biases) -> None:
    """Add offsets to some of `[row, token]` logits, in place."""
    rows, tokens, offsets = upload(biases, logits.device)
    logits[rows, tokens] += offsets


def _tokens_between(history: Tensor, start: Tensor, end: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Gather each row's span, padded with its last token, and tell which are not padding.

    A token may thus come many times, and each of them is written the same value.
    """
    indexes = start + torch.arange(width, device=history.device)
    return history[torch.minimum(indexes, end - 1)].long(), indexes < end
