"""The attention kernels against a plain softmax in NumPy."""

import numpy as np
import pytest
import torch

from decode_service.batch import ForwardBatch, SequenceRows
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.kv_pool import KVPool
from decode_service.models.staging import stage


@pytest.mark.parametrize("kernels", [NumbaKernels(), TorchKernels(torch.device("cpu"), torch.float32)])
@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_shared_and_private_contexts(seed, kernels):
    random = np.random.default_rng(seed)
    kv_heads, group, head = (int(random.choice(one)) for one in ([1, 3], [1, 2, 3, 7, 40], [8, 64, 80]))
    window, cap = random.choice([None, None, 5, 70]), random.choice([0, 3.0])
    sizes = ModelDimensions(1, 0, 0, kv_heads * group, kv_heads, head, 0, (window,))
    pool, free = KVPool(sizes, kernels), iter(random.permutation(2000).astype(np.int32))
    pool.allocate(2000)
    layer, stems, spans = (
        (pool.keys[0].numpy(), pool.values[0].numpy()),
        [[next(free) for _ in range(150)] for _ in range(2)],
        [],
    )
    for number in range(24):
        rows = random.choice([1, 1, 1, 4, 37])
        slots = stems[number // 12][: random.choice([0, 131, 150])] + [next(free) for _ in range(rows + number)]
        spans.append(SequenceRows([0] * rows, np.array(slots), ()))
    batch = ForwardBatch.pack(spans)
    queries = np.zeros((len(batch.slots), sizes.heads, pool.width), np.float32)
    for array in (queries, *layer):
        array[...] = random.normal(size=array.shape) * (np.arange(pool.width) < head)
    sinks = random.normal(size=sizes.heads).astype(np.float32) if seed % 2 else None
    metadata = stage(batch, pool)[0].attention_metadata
    out = pool.attend(
        0, torch.from_numpy(queries), metadata, 0.3, cap, None if sinks is None else torch.from_numpy(sinks)
    )
    for row, (start, position) in enumerate(zip(batch.starts, batch.positions, strict=True)):
        slots = batch.context[start : start + position + 1][-(window or 2000) :]
        keys, values = (array[:, slots].repeat(group, 0) for array in layer)
        scores = 0.3 * np.einsum("hd,htd->ht", queries[row].astype(float), keys)
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        mass = weights.sum(1) + (0 if sinks is None else np.exp(sinks))
        np.testing.assert_allclose(
            out[row], np.einsum("ht,htd->hd", weights / mass[:, None], values)[:, :head], atol=2e-5
        )


@pytest.mark.parametrize("shares", [True, False])
def test_a_prefix_common_to_the_batch_is_read_once_for_each_tile(shares):
    spans = [SequenceRows([0], np.array([*range(100), 100 + number], np.int32), ()) for number in range(64)]
    tiles = KVPool(
        ModelDimensions(1, 0, 0, 2, 1, 8, 0, (None,)), NumbaKernels(), shares_attention=shares
    ).attention_metadata(ForwardBatch.pack(spans))[-1]
    assert (len(tiles) <= 8, set(tiles[:, 2])) == (shares, {100 * shares})
