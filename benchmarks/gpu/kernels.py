"""Times one layer's attention beside cuDNN's, and the sampler. Without a card, torch's own code stands in for both."""

import math
import timeit
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention, functional

from decode_service.kernels.interface import NO_SINK, RowContexts, Scoring
from decode_service.kernels.reference import TorchKernels
from decode_service.startup.hardware import choose_dtype

SAMPLERS = {
    "greedy": (0, 0, 1, 0),
    "temperature": (0.7, 0, 1, 0),
    "top-p": (0.7, 0, 0.9, 0),
    "top-k and top-p": (0.7, 20, 0.8, 0),
}
_COPIES = 4  # Of the data, which take turns, so that none is still in the card's cache.


class Batch(NamedTuple):
    """Requests that each have so many new rows, at the end of a context of which the first `shared` are common."""

    requests: int
    rows: int
    context: int
    shared: int = 0


def kernels_for(device: torch.device) -> TorchKernels:
    dtype = choose_dtype("auto", device, "llama")
    if device.type == "cpu":
        return TorchKernels(device, dtype)
    from decode_service.kernels.gpu.backend import TritonKernels

    return TritonKernels(device, dtype)


def attention_seconds(kernels: TorchKernels, config: Any, batch: Batch) -> float:
    """Time attention over slots that are scattered through the pool."""
    heads, kv_heads, head = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    table = np.random.default_rng(0).permutation(batch.requests * batch.context).reshape(batch.requests, -1)
    table[:, : batch.shared] = table[0, : batch.shared]
    starts = np.repeat(batch.context * np.arange(batch.requests), batch.rows)
    positions = np.tile(np.arange(batch.context - batch.rows, batch.context), batch.requests)
    contexts = RowContexts(*(array.astype(np.int32) for array in (table.ravel(), starts, positions)))
    arrays = kernels.attention_metadata(contexts, heads, kv_heads, head, True)
    metadata = [torch.from_numpy(array).to(kernels.device) for array in arrays]
    scoring = Scoring(head**-0.5, 0.0, table.size, torch.full([heads], NO_SINK, device=kernels.device))
    queries, pools = (
        normal(kernels, len(starts), heads, head),
        normal(kernels, _COPIES, 2, kv_heads, table.size, head),
    )
    return mean_seconds(
        kernels, [partial(kernels.attend, queries, pool[0], pool[1], metadata, scoring) for pool in pools]
    )


def cudnn_seconds(kernels: TorchKernels, config: Any, batch: Batch) -> float:
    """Time cuDNN on dense tensors, or return NaN if it cannot run here.

    It has no mask for the end of a prompt, so one request's chunk is given its share of the whole prompt's time.
    """
    is_chunk = batch.requests == 1 and batch.rows > 1
    rows = batch.context if is_chunk else batch.rows
    queries = normal(kernels, batch.requests, config.num_attention_heads, rows, config.head_dim)
    pools = normal(kernels, _COPIES, 2, batch.requests, config.num_key_value_heads, batch.context, config.head_dim)
    attend = partial(functional.scaled_dot_product_attention, is_causal=is_chunk, enable_gqa=True)
    try:
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION) if queries.is_cuda else nullcontext():
            seconds = mean_seconds(kernels, [partial(attend, queries, *pool) for pool in pools])
    except RuntimeError:
        return math.nan
    return seconds * (1 - (1 - batch.rows / batch.context) ** 2) if is_chunk else seconds


def sampling_seconds(kernels: TorchKernels, vocabulary_size: int, rows: int, settings: Sequence[float]) -> float:
    """Time the sampler on normal logits with a deviation of 3, under a mask that allows every token."""
    masks = torch.full([1, -(-vocabulary_size // 32)], -1, dtype=torch.int32, device=kernels.device)
    mask_rows = masks.new_tensor([[0, -1]] * rows)
    numbers = torch.tensor([[*settings, 0.5]] * rows, device=kernels.device)
    copies = 3 * normal(kernels, _COPIES, rows, vocabulary_size)
    return mean_seconds(kernels, [partial(kernels.sample, logits, masks, mask_rows, numbers) for logits in copies])


def normal(kernels: TorchKernels, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=kernels.dtype, device=kernels.device)


def mean_seconds(kernels: TorchKernels, calls: Sequence[Callable[[], Tensor]]) -> float:
    """Return the mean time of the calls. On a card they are replayed from a graph, so that the host plays no part."""

    def run() -> None:
        for call in calls:
            call()

    if kernels.device.type == "cpu":
        return min(timeit.repeat(run, number=1, repeat=3)) / len(calls)
    from triton.testing import do_bench_cudagraph

    torch.cuda.synchronize()  # It runs on a stream of its own, which would not wait for the inputs.
    return float(do_bench_cudagraph(run, rep=10, return_mode="median")) / 1e3 / len(calls)
