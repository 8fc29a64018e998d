"""Wraps the Numba kernels, so that they take and return tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from decode_service.kernels.cpu import attention, flash_attention, linear, pointwise, recurrent, rotary, shared_prefix
from decode_service.kernels.cpu.low_rank import TiledLowRank
from decode_service.kernels.interface import (
    Activation,
    DeltaRule,
    GroupedMatMul,
    LowRank,
    MatMul,
    RowContexts,
    Scans,
    Scoring,
)
from decode_service.quantization.weight import QuantizedWeight, Weight
from guiderail_shared.jit import Ints


class NumbaKernels:
    """The kernels of a CPU. `matmul` is `auto`, or a name in `linear.MATMULS[dtype]`.

    `dtype` is that of the KV pool and of a product's factors. What passes between kernels is float32 in any case.
    """

    device, activation_dtype = torch.device("cpu"), torch.float32

    def __init__(self, matmul: str = "auto", dtype: torch.dtype = torch.float32) -> None:
        self.dtype, self.pool_dtype, self._matmul = dtype, dtype, matmul
        is_narrow = dtype == torch.bfloat16
        self._rotate_and_store = rotary.rotate_and_store_pairs if is_narrow else rotary.rotate_and_store
        self._tiles = flash_attention.tiles if is_narrow else shared_prefix.tiles
        self._attend = flash_attention.attend if is_narrow else attention.attend
        self._in_use: set[str] = set()

    @property
    def name(self) -> str:
        return f"Numba kernels, --cpu-matmul {' and '.join(sorted(self._in_use)) or 'unused'}"

    def width(self, head: int) -> int:
        return head + -head % attention.STRIP

    def matmul(self, weight: Weight) -> MatMul:
        if isinstance(weight, QuantizedWeight):
            return linear.unpacking(weight)
        return linear.MATMULS[self.dtype][self._choose_matmul(weight)](weight)

    @property
    def gated_matmul(self) -> Callable[[Tensor], MatMul] | None:
        return linear.gated_dot if self._kind_for(torch.bfloat16) == "dot" else None

    def grouped_matmul(self, weights: Weight) -> GroupedMatMul:
        if isinstance(weights, QuantizedWeight):
            return linear.unpacking(weights)
        return linear.grouped(weights, self.dtype, self._choose_matmul(weights))

    def low_rank(self, slots: int, rank: int, inputs: int, widths: Sequence[int]) -> LowRank:
        return TiledLowRank(slots, rank, inputs, widths)

    def _choose_matmul(self, weight: Tensor) -> str:
        self._in_use.add(kind := self._kind_for(weight.dtype))
        return kind

    def _kind_for(self, weight_dtype: torch.dtype) -> str:
        return linear.default_matmul(self.dtype, weight_dtype) if self._matmul == "auto" else self._matmul

    def add_and_normalize(self, update: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        pointwise.add_and_normalize(update.numpy(), residual.numpy(), weight.numpy(), epsilon)

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        out = torch.empty(gate_up.shape[0], gate_up.shape[1] // 2)
        pointwise.act_and_mul(gate_up.numpy(), activation is Activation.GELU_TANH, out.numpy())
        return out

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        queries = torch.empty(qkv.shape[0], qkv.shape[1] - 2 * keys.shape[0], keys.shape[2])
        arrays = qkv.numpy(), cos.numpy(), sin.numpy(), slots.numpy(), _words(keys), _words(values)
        self._rotate_and_store(*arrays, queries.numpy())
        return queries

    def attention_metadata(
        self, contexts: RowContexts, heads: int, kv_heads: int, head: int, shares_prefixes: bool
    ) -> list[Ints]:
        return [*contexts, self._tiles(*contexts, heads // kv_heads, shares_prefixes)]

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, metadata: Sequence[Tensor], scoring: Scoring
    ) -> Tensor:
        out = torch.empty(queries.shape)
        context, starts, positions, tiles = (tensor.numpy() for tensor in metadata)
        arrays = queries.numpy(), _words(keys), _words(values), context, starts, positions, tiles, scoring.sinks.numpy()
        self._attend(*arrays, scoring.scale, scoring.cap, scoring.window, torch.get_num_threads(), out.numpy())
        return out

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, rings: Tensor, scans: Scans) -> Tensor:
        out = torch.empty(len(x) + scans.replayed, x.shape[1])
        arrays = x.numpy(), weight.numpy(), tails.numpy(), rings.numpy(), scans.table.numpy(), scans.saves.numpy()
        recurrent.convolve(*arrays, out.numpy(), torch.get_num_threads())
        return out

    def delta_rule(self, x: Tensor, rule: DeltaRule, matrices: Tensor, scans: Scans) -> Tensor:
        out = torch.empty(len(scans.saves), matrices.shape[1], matrices.shape[3])
        arrays = rule.rates.numpy(), rule.biases.numpy(), matrices.numpy(), scans.table.numpy(), scans.saves.numpy()
        recurrent.delta_rule(x.numpy(), rule.key_heads, *arrays, out.numpy(), torch.get_num_threads())
        return out


def _words(layer: Tensor) -> Any:
    """View a layer of the pool as an array of floats, or of pairs, since NumPy has no bfloat16."""
    return (layer.view(torch.int32) if layer.dtype == torch.bfloat16 else layer).numpy()
