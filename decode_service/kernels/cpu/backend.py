"""Wraps the Numba kernels, so that they take and return tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decode_service.kernels.cpu import attention, linear, pointwise, rotary, shared_prefix
from decode_service.kernels.interface import MatMul, RowContexts, Scoring
from guiderail_shared.jit import Ints


class NumbaKernels:
    """The kernels of a CPU. `matmul` is `auto`, or a key of `linear.MATMULS`."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, matmul: str = "auto") -> None:
        self._matmul = matmul
        self._in_use: set[str] = set()

    @property
    def name(self) -> str:
        return f"Numba kernels, --cpu-matmul {' and '.join(sorted(self._in_use))}"

    def width(self, head: int) -> int:
        return head + -head % attention.STRIP

    def matmul(self, weight: Tensor) -> MatMul:
        kind = linear.default_matmul(weight.dtype) if self._matmul == "auto" else self._matmul
        self._in_use.add(kind)
        return linear.MATMULS[kind](weight)

    def add_and_normalize(self, update: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        pointwise.add_and_normalize(update.numpy(), residual.numpy(), weight.numpy(), epsilon)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        out = torch.empty(gate_up.shape[0], gate_up.shape[1] // 2)
        pointwise.gated_silu(gate_up.numpy(), out.numpy())
        return out

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        queries = torch.empty(qkv.shape[0], qkv.shape[1] - 2 * keys.shape[0], keys.shape[2])
        rotary.rotate_and_store(*(tensor.numpy() for tensor in (qkv, cos, sin, slots, keys, values, queries)))
        return queries

    def attention_metadata(
        self, contexts: RowContexts, heads: int, kv_heads: int, head: int, shares_prefixes: bool
    ) -> list[Ints]:
        return [*contexts, shared_prefix.tiles(*contexts, heads // kv_heads, shares_prefixes)]

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, metadata: Sequence[Tensor], scoring: Scoring
    ) -> Tensor:
        out = torch.empty(queries.shape)
        context, starts, positions, tiles = (tensor.numpy() for tensor in metadata)
        arrays = queries.numpy(), keys.numpy(), values.numpy(), context, starts, positions, tiles, scoring.sinks.numpy()
        attention.attend(*arrays, scoring.scale, scoring.cap, scoring.window, torch.get_num_threads(), out.numpy())
        return out
