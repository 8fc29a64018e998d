"""Gathers the Triton kernels into one backend. Products by one plain weight stay with torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decode_service.kernels.gpu import attention, grouped, penalties, pointwise, recurrent, rotary, sampling
from decode_service.kernels.gpu.quantized import QuantizedProducts
from decode_service.kernels.gpu.shapes import card_of, shape_of
from decode_service.kernels.interface import Activation, DeltaRule, GroupedMatMul, MatMul, RowContexts, Scans, Scoring
from decode_service.kernels.reference import TorchKernels
from decode_service.quantization.weight import QuantizedWeight, Weight
from guiderail_shared.jit import Ints


class TritonKernels(TorchKernels):
    name = "Triton kernels"

    def __init__(self, device: torch.device, dtype: torch.dtype, pool_dtype: torch.dtype | None = None) -> None:
        super().__init__(device, dtype, pool_dtype)
        self._quantized = QuantizedProducts(device, dtype)

    def matmul(self, weight: Weight) -> MatMul:
        return self._quantized.make(weight) if isinstance(weight, QuantizedWeight) else super().matmul(weight)

    def grouped_matmul(self, weights: Weight) -> GroupedMatMul:
        if isinstance(weights, QuantizedWeight):
            return self._quantized.make(weights)
        # Elsewhere torch reads the groups' ends on the host, which waits for the card and cannot be captured.
        if self.device.type == "cuda" and self.dtype == torch.bfloat16 and card_of(self.device).capability == 90:
            return super().grouped_matmul(weights)
        return grouped.GroupedProduct(weights, self.device, self.dtype)

    def add_and_normalize(self, update: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        pointwise.add_and_normalize(update, residual, weight, epsilon)

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return pointwise.act_and_mul(gate_up, activation)

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        return rotary.rotate_and_store(qkv, cos, sin, slots, keys, values)

    def attention_metadata(
        self, contexts: RowContexts, heads: int, kv_heads: int, head: int, shares_prefixes: bool
    ) -> list[Ints]:
        return attention.attention_metadata(
            contexts, shape_of(heads, kv_heads, head, self.dtype, self.device), shares_prefixes
        )

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, metadata: Sequence[Tensor], scoring: Scoring
    ) -> Tensor:
        return attention.attend(queries, keys, values, metadata, scoring)

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, rings: Tensor, scans: Scans) -> Tensor:
        return recurrent.convolve(x, weight, tails, rings, scans)

    def delta_rule(self, x: Tensor, rule: DeltaRule, matrices: Tensor, scans: Scans) -> Tensor:
        return recurrent.delta_rule(x, rule, matrices, scans)

    def penalize(self, logits: Tensor, history: Tensor, rows: Tensor, spans: Tensor, strengths: Tensor) -> None:
        penalties.penalize(logits, history, rows, spans, strengths)

    def sample(self, logits: Tensor, masks: Tensor, mask_rows: Tensor, settings: Tensor) -> Tensor:
        return sampling.sample(logits, masks, mask_rows, settings)
