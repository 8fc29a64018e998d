"""The attention kernels against a plain softmax in NumPy."""

import numpy as np
import pytest
import torch

from decode_service.batch import ForwardBatch, SequenceRows
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.kv_pool import Heads, KVPool
from decode_service.models.staging import stage

NARROW = NumbaKernels(dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("kernels", "tolerance"),
    [(NumbaKernels(), 2e-5), (TorchKernels(torch.device("cpu"), torch.float32), 2e-5), (NARROW, 3e-2)],
    ids=["numba", "torch", "bfloat16"],
)
@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_shared_and_private_contexts(seed, kernels, tolerance):
    random = np.random.default_rng(seed)
    kv_heads, group, head = (int(random.choice(one)) for one in ([1, 3], [1, 2, 3, 7, 40], [8, 64, 80, 512]))
    window, cap = random.choice([None, None, 5, 70]), random.choice([0, 3.0])
    pool, free = KVPool(kernels), iter(random.permutation(2000).astype(np.int32))
    pool.add_layer(Heads(5, 1, 16))  # Another shape, which has other metadata.
    cache = pool.add_layer(Heads(kv_heads * group, kv_heads, head), window)
    pool.allocate(2000)
    stems, spans = [[next(free) for _ in range(150)] for _ in range(2)], []
    for number in range(24):
        rows = random.choice([1, 1, 1, 4, 37])
        slots = stems[number // 12][: random.choice([0, 131, 150])] + [next(free) for _ in range(rows + number)]
        spans.append(SequenceRows([0] * rows, np.array(slots), ()))
    batch = ForwardBatch.pack(spans)
    queries, unused = torch.zeros(len(batch.slots), cache.heads.queries, cache.width), [*free]
    for tensor in (queries, cache.keys, cache.values):
        tensor[...] = torch.from_numpy(random.normal(size=tensor.shape) * (np.arange(cache.width) < head))
    queries *= min(80 / head, 1)
    cache.keys[:, unused] = cache.values[:, unused] = torch.nan
    layer = cache.keys.float().numpy(), cache.values.float().numpy()
    sinks = random.normal(size=cache.heads.queries).astype(np.float32) if seed % 2 else None
    metadata = stage(batch, pool)[0].attention_metadata
    out = cache.attend(queries, metadata, 0.3, cap, None if sinks is None else torch.from_numpy(sinks))
    for row, (start, position) in enumerate(zip(batch.starts, batch.positions, strict=True)):
        slots = batch.context[start : start + position + 1][-(window or 2000) :]
        keys, values = (array[:, slots].repeat(group, 0) for array in layer)
        scores = 0.3 * np.einsum("hd,htd->ht", queries[row].double(), keys)
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        mass = weights.sum(1) + (0 if sinks is None else np.exp(sinks))
        np.testing.assert_allclose(
            out[row], np.einsum("ht,htd->hd", weights / mass[:, None], values)[:, :head], atol=tolerance
        )


@pytest.mark.parametrize("window", [None, 1, 64, 200])
@pytest.mark.parametrize("slope", [-50.0, 50.0])
def test_bfloat16_sees_exactly_to_the_edges_of_a_window(window, slope):
    """Scores rise or fall steeply along the context, so each row must return its newest or its oldest value."""
    pool, tokens = KVPool(NARROW), torch.arange(300)
    cache = pool.add_layer(Heads(3, 1, 2), window)
    pool.allocate(300)
    for tensor in (cache.keys, cache.values):
        tensor.zero_()[0, :, :2] = torch.stack([tokens // 16, tokens % 16], 1)
    queries = torch.zeros(300, 3, cache.width)
    queries[:, :, :2] = torch.tensor([16 * slope, slope])
    batch = ForwardBatch.pack([SequenceRows([0] * 300, np.arange(300, dtype=np.int32), ())])
    out = cache.attend(queries, stage(batch, pool)[0].attention_metadata, 1)
    expected = tokens if slope > 0 else (tokens + 1 - (window or 300)).clamp(min=0)
    assert (out @ torch.tensor([16.0, 1.0])).round().tolist() == expected[:, None].expand(-1, 3).tolist()


@pytest.mark.parametrize("kernels", [NumbaKernels(), NARROW], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("shares", [True, False])
def test_a_prefix_common_to_the_batch_is_read_once_for_each_tile(shares, kernels):
    spans = [SequenceRows([0], np.array([*range(100), 100 + number], np.int32), ()) for number in range(64)]
    pool = KVPool(kernels, shares_attention=shares)
    pool.add_layer(Heads(2, 1, 8))
    tiles = pool.attention_metadata(ForwardBatch.pack(spans))[-1]
    assert (len(tiles) <= 8, set(tiles[:, 2])) == (shares, {100 * shares})
