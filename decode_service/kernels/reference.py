"""Implements the kernels in plain torch, for any device: the Triton kernels' reference, and their fallback."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from decode_service.kernels import recurrent
from decode_service.kernels.interface import (
    FP8_GREATEST,
    GREEDY_BELOW,
    NO_TOKEN,
    Activation,
    DeltaRule,
    GroupedMatMul,
    LowRank,
    MatMul,
    RowContexts,
    Scans,
    Scoring,
)
from decode_service.kernels.low_rank import MaskedLowRank
from decode_service.quantization.weight import QuantizedWeight, Weight
from guiderail_shared.jit import Ints

_MOST_SCORES = 1 << 20  # For each head, in one product.


class TorchKernels:
    name = "torch kernels"
    gated_matmul = None

    def __init__(self, device: torch.device, dtype: torch.dtype, pool_dtype: torch.dtype | None = None) -> None:
        self.device, self.dtype, self.activation_dtype, self.pool_dtype = device, dtype, dtype, pool_dtype or dtype

    def width(self, head: int) -> int:
        return head

    def matmul(self, weight: Weight) -> MatMul:
        if isinstance(weight, QuantizedWeight):
            kept = weight.to(self.device)
            return lambda x: functional.linear(x, kept.dequantize().to(x.dtype))
        return partial(functional.linear, weight=weight.to(self.device, self.dtype))

    def grouped_matmul(self, weights: Weight) -> GroupedMatMul:
        if isinstance(weights, QuantizedWeight):
            kept = weights.to(self.device)
            return lambda x, ends: grouped_matmul(kept.dequantize().to(x.dtype))(x, ends)
        return grouped_matmul(weights.to(self.device, self.dtype))

    def low_rank(self, slots: int, rank: int, inputs: int, widths: Sequence[int]) -> LowRank:
        return MaskedLowRank(slots, rank, inputs, widths, self.device, self.dtype)

    def add_and_normalize(self, update: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        total = update.float() + residual
        residual.copy_(total)
        update.copy_(functional.rms_norm(total, [len(weight)], weight.float(), epsilon))

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return up * (
            functional.silu(gate) if activation is Activation.SILU else functional.gelu(gate, approximate="tanh")
        )

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        kv_heads = len(keys)
        rotated = rotate(qkv[:, :-kv_heads], cos, sin)
        for layer, source in ((keys, rotated), (values, qkv)):
            own = source[:, -kv_heads:].transpose(0, 1)
            layer[:, slots] = own.clamp(-FP8_GREATEST, FP8_GREATEST).to(layer.dtype) if layer.itemsize == 1 else own
        return rotated[:, :-kv_heads].contiguous()

    def attention_metadata(
        self, contexts: RowContexts, heads: int, kv_heads: int, head: int, shares_prefixes: bool
    ) -> list[Ints]:
        """Cut the rows into runs within one request. Return the slots and the runs.

        A run is its first row, its end, and where its slots start and end.
        """
        firsts, runs = np.flatnonzero(np.diff(contexts.starts, prepend=-1)), []
        for first, end in zip(firsts, [*firsts[1:], len(contexts.starts)], strict=True):
            start, most = contexts.starts[first], max(_MOST_SCORES // (int(contexts.positions[end - 1]) + 1), 1)
            for row in range(first, end, most):
                last = min(row + most, end) - 1
                runs.append((row, last + 1, start, start + contexts.positions[last] + 1))
        return [contexts.slots, np.array(runs, np.int32)]

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, metadata: Sequence[Tensor], scoring: Scoring
    ) -> Tensor:
        (context, runs), out = metadata, torch.empty_like(queries)
        grouped, sinks = queries.unflatten(1, (len(keys), -1)), scoring.sinks.view(len(keys), -1, 1)
        for first, end, start, stop in runs.tolist():
            slots, indexes = context[start:stop], torch.arange(stop - start, device=self.device)
            scores = torch.einsum("rkgd,ktd->rkgt", grouped[first:end].float(), keys[:, slots].float()) * scoring.scale
            if scoring.cap:
                scores = torch.tanh(scores / scoring.cap) * scoring.cap
            ages = (indexes[first - end :, None] - indexes)[:, None, None]
            scores = scores.masked_fill((ages < 0) | (ages >= scoring.window), -torch.inf)
            weights = torch.cat([scores, sinks.expand(end - first, -1, -1, -1)], 3).softmax(3)[..., :-1]
            out[first:end] = torch.einsum("rkgt,ktd->rkgd", weights, values[:, slots].float()).flatten(1, 2)
        return out

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, rings: Tensor, scans: Scans) -> Tensor:
        return recurrent.convolve(x, weight, tails, rings, scans)

    def delta_rule(self, x: Tensor, rule: DeltaRule, matrices: Tensor, scans: Scans) -> Tensor:
        return recurrent.delta_rule(x, rule, matrices, scans)

    def penalize(self, logits: Tensor, history: Tensor, rows: Tensor, spans: Tensor, strengths: Tensor) -> None:
        penalize(logits, history, rows, spans, strengths)

    def sample(self, logits: Tensor, masks: Tensor, mask_rows: Tensor, settings: Tensor) -> Tensor:
        (temperature, top_k, top_p, min_p, noise), logits = settings.T[..., None], logits.float()
        ids = torch.arange(logits.shape[1], dtype=torch.int32, device=self.device)

        def is_banned(rows: Tensor) -> Tensor:
            return (masks[rows][:, ids >> 5] >> (ids & 31) & 1 == 0) & (rows[:, None] >= 0)

        unmasked, (score, ending) = logits.argmax(1), logits.masked_fill(is_banned(mask_rows[:, 1]), -torch.inf).max(1)
        ending = ending.masked_fill((mask_rows[:, 1] < 0) | ~score.isfinite(), NO_TOKEN)
        logits = logits.masked_fill(is_banned(mask_rows[:, 0]), -torch.inf)
        peak, best = logits.max(1, keepdim=True)
        weights = ((logits - peak) / temperature.clamp(min=GREEDY_BELOW)).exp().nan_to_num(0)
        falling = weights.sort(1, descending=True).values
        ranks = torch.where(top_k > 0, top_k, len(ids)).clamp(max=len(ids)).long() - 1
        floor = torch.maximum(falling.gather(1, ranks), min_p)
        sums = (falling * (falling >= floor)).cumsum(1)
        nucleus = falling.gather(1, (sums[:, :-1] < top_p * sums[:, -1:]).sum(1, keepdim=True))
        weights *= weights >= torch.where(top_p < 1, torch.maximum(floor, nucleus), floor)
        sums = weights.cumsum(1)
        is_reached = (weights > 0) & (functional.pad(sums[:, :-1], (1, 0)) <= noise * sums[:, -1:])
        first = (weights > 0).int().argmax(1, keepdim=True)
        drawn = torch.maximum((is_reached * ids).amax(1, keepdim=True), first)
        token = torch.where(temperature < GREEDY_BELOW, best, drawn).masked_fill(~peak.isfinite(), NO_TOKEN)
        return torch.stack([token[:, 0], ending, unmasked]).int()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `[row, head, size]`."""
    cos, sin = cos[:, None], sin[:, None]
    low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2).to(x.dtype)


def grouped_matmul(weights: Tensor) -> GroupedMatMul:
    """Do as `Kernels.grouped_matmul` says, with torch's product. That takes only rows of whole 16-byte blocks."""
    padding = -weights.shape[2] % (16 // weights.itemsize)

    def padded(x: Tensor) -> Tensor:
        return functional.pad(x, (0, padding)) if padding else x

    columns = padded(weights).mT
    return lambda x, ends: functional.grouped_mm(padded(x), columns, offs=ends).contiguous()


def penalize(logits: Tensor, history: Tensor, rows: Tensor, spans: Tensor, strengths: Tensor) -> None:
    """Do as `DeviceKernels.penalize` says, a row at a time. The host's sampler uses it too."""
    for row, (start, reply, end), (repetition, presence, frequency) in zip(
        rows.tolist(), spans.tolist(), strengths.tolist(), strict=True
    ):
        own = logits[row]
        if repetition != 1:
            values = own[tokens := history[start:end]]
            own[tokens] = torch.where(values > 0, values / repetition, values * repetition)
        if presence or frequency:
            tokens, counts = history[reply:end].unique(return_counts=True)
            own[tokens] -= presence + frequency * counts
