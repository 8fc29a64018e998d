"""Times a layer's matrix products in each format of weight: those of a dense model, and those of experts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.kernels import mean_seconds, normal
from decode_service.kernels.reference import TorchKernels
from decode_service.quantization.rounding import to_fp8, to_int8
from decode_service.quantization.weight import Code, Weight


class Mixture(NamedTuple):
    """The sizes of a layer of experts."""

    hidden: int
    inner: int
    experts: int
    top_k: int


def _to_int4(weight: Tensor) -> Weight:
    wide = to_int8(weight)
    return replace(wide, code=Code.UINT4, codes=wide.codes >> 4, scales=wide.scales * 16, zeros=wide.zeros >> 4)


FORMATS: dict[str, Callable[[Tensor], Weight]] = {
    "16 bits": lambda x: x,
    "FP8": to_fp8,
    "int8": to_int8,
    "int4": _to_int4,
}


def dense_seconds(kernels: TorchKernels, config: Any, name: str, counts: Sequence[int]) -> Iterator[float]:
    """Time a layer's four products together, for each count of rows."""
    hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    shapes = (queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)
    products = {kernels.matmul(FORMATS[name](normal(kernels, *shape))): shape[1] for shape in shapes}
    for rows in counts:
        calls = [partial(product, normal(kernels, rows, inputs)) for product, inputs in products.items()]
        yield len(calls) * mean_seconds(kernels, calls)


def expert_seconds(kernels: TorchKernels, sizes: Mixture, name: str, counts: Sequence[int]) -> Iterator[float]:
    """Time the two grouped products together, for each count of rows. Each row has random experts."""
    shapes = (sizes.experts, 2 * sizes.inner, sizes.hidden), (sizes.experts, sizes.hidden, sizes.inner)
    products = {kernels.grouped_matmul(FORMATS[name](normal(kernels, *shape))): shape[2] for shape in shapes}
    for rows in counts:
        chosen = torch.rand(rows, sizes.experts).topk(sizes.top_k).indices.flatten()
        ends = chosen.bincount(minlength=sizes.experts).cumsum(0).to(kernels.device, torch.int32)
        calls = [partial(product, normal(kernels, len(chosen), inputs), ends) for product, inputs in products.items()]
        yield len(calls) * mean_seconds(kernels, calls)
