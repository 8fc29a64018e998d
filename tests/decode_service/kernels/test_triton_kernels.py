"""Each kernel against torch, on ragged shapes. Whatever a kernel should not read, or has yet to write, is NaN."""

import numpy as np
import pytest
import torch

from decode_service.batch import ForwardBatch, SequenceRows
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.cpu import sampling as on_host
from decode_service.kernels.gpu import attention, sampling, shapes, tasks
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.interface import NO_TOKEN, RowContexts
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.kv_pool import KVPool
from decode_service.models.staging import stage, upload
from decode_service.runner.probes import check_kernels
from tests.support.cards import CARDS
from tests.support.devices import DEVICE, HALF


@pytest.fixture(autouse=True)
def poisoned():
    """In this mode, torch fills what `empty` returns with NaN, or with the greatest integer."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[torch.float32, HALF], ids=["float32", "half"])
def pair(request):
    return TritonKernels(DEVICE, request.param), TorchKernels(DEVICE, request.param)


def normal(kernels, *shape):
    return torch.randn(shape).to(DEVICE, kernels.dtype)


def assert_close(actual, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[expected.dtype]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 100), (3, 2500)])
def test_triton_norm_and_activation(pair, rows, width):
    update, residual, weight = normal(pair[0], rows, width), normal(pair[0], rows, width), normal(pair[0], width)
    ours, theirs = ((update.clone(), residual.clone()) for _ in pair)
    for kernels, tensors in zip(pair, (ours, theirs), strict=True):
        kernels.add_and_normalize(*tensors, weight, 0.01)
    assert_close(torch.cat(ours), torch.cat(theirs))
    gate_up = 3 * normal(pair[0], rows, 2 * width)
    assert_close(*(kernels.gated_silu(gate_up) for kernels in pair))


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 2), (9, 3, 80), (8, 2, 128)])
def test_triton_rope_writes_its_slots_and_no_others(pair, heads, kv_heads, size):
    qkv, angles = normal(pair[0], 7, heads + 2 * kv_heads, size), torch.randn(7, size // 2).to(DEVICE)
    slots = torch.tensor([9, 0, 4, 19, 5, -1, -1], dtype=torch.int32, device=DEVICE)
    results = []
    for kernels, rows in zip(pair, (7, 5), strict=True):
        pool = qkv.new_empty(2, kv_heads, 20, size)
        queries = kernels.rotate_and_store(qkv[:rows], angles[:rows].cos(), angles[:rows].sin(), slots[:rows], *pool)
        results.append(torch.cat([queries[:5].flatten(), pool.flatten()]))
    assert_close(*results)
    assert pool.isnan().all(3).all(1).all(0).sum() == 15


def ragged(random, requests):
    """Decoding rows, drafts and chunks, over private slots and two shared stems."""
    free = iter(random.permutation(4000).astype(np.int32))
    stems, spans = [[next(free) for _ in range(200)] for _ in range(2)], []
    for number in range(requests):
        rows, own = random.choice([1, 1, 1, 4, 37]), random.choice([0, 3, 20, 400], p=[0.3, 0.3, 0.3, 0.1])
        slots = stems[2 * number // requests][: random.choice([0, 131, 200, 200])]
        spans.append(SequenceRows([0] * rows, np.array(slots + [next(free) for _ in range(rows + own)]), ()))
    return ForwardBatch.pack(spans)


@pytest.mark.parametrize("seed", range(6))
def test_triton_attention(pair, seed):
    random = np.random.default_rng(seed)
    kv_heads, group, size = [(1, 1, 8), (2, 3, 80), (1, 4, 128), (1, 20, 16), (2, 2, 64), (1, 7, 12)][seed]
    window, cap = [(None, 0), (70, 0), (None, 3.0), (5, 0)][seed % 4]
    batch, sizes = (
        ragged(random, 1 + 2 * seed),
        ModelDimensions(1, 0, 0, kv_heads * group, kv_heads, size, 0, (window,)),
    )
    rows, used = len(batch.tokens), torch.from_numpy(np.unique(batch.context))
    queries, stored = normal(pair[0], rows + 3, sizes.heads, size), normal(pair[0], 2, kv_heads, len(used), size)
    sinks, results = torch.randn(sizes.heads).to(DEVICE) if seed % 2 else None, []
    for kernels, own in zip(pair, (batch.padded(rows + 3), batch), strict=True):
        pool = KVPool(sizes, kernels)
        pool.allocate(4000)
        pool.keys[0][:, used], pool.values[0][:, used] = stored
        results.append(
            pool.attend(0, queries[: len(own.tokens)], stage(own, pool)[0].attention_metadata, 0.2, cap, sinks)
        )
    assert results[0].isfinite().all() and not results[0][rows:].any()
    assert_close(results[0][:rows], results[1])


def test_triton_attention_in_the_small_blocks_of_a_t4(monkeypatch):
    monkeypatch.setattr(shapes, "card_of", lambda _: CARDS["T4"])
    shape = shapes.shape_of(2, 1, 256, torch.float32, DEVICE)
    assert (shape.lanes, shape.block) == ((16, 16), 16)
    batch, results = ragged(np.random.default_rng(0), 3), []
    queries, stored = torch.randn(len(batch.tokens), 2, 256).to(DEVICE), torch.randn(2, 1, 4000, 256).to(DEVICE)
    for kind in (TritonKernels, TorchKernels):
        pool = KVPool(ModelDimensions(1, 0, 0, 2, 1, 256, 0, (None,)), kind(DEVICE, torch.float32))
        pool.keys, pool.values = [stored[0]], [stored[1]]
        results.append(pool.attend(0, queries, stage(batch, pool)[0].attention_metadata, 1 / 16))
    assert_close(*results)


@pytest.mark.parametrize("seed", range(40))
def test_triton_tasks_cover_each_context_once_within_their_bounds(seed):
    random = np.random.default_rng(seed)
    batch, most_rows, splits = ragged(random, random.integers(1, 9)), random.choice([1, 3, 64]), random.choice([1, 66])
    found, parts = tasks.make_tasks(batch.context, batch.starts, batch.positions, most_rows, splits, True)
    rows = len(batch.tokens)
    assert len(found) <= tasks.most_tasks(rows, splits) and parts[-1] <= tasks.most_parts(rows, splits, most_rows)
    for row, (start, position) in enumerate(zip(batch.starts, batch.positions, strict=True)):
        own = [task for task in found if task[0] <= row < task[0] + task[1] <= task[0] + most_rows]
        assert [task[5] for task in own] == list(range(parts[row + 1] - parts[row]))
        read = np.concatenate([batch.context[at + low : at + high] for _, _, at, low, high, _ in own])
        assert list(read[: position + 1]) == list(batch.context[start : start + position + 1])


def test_triton_tasks_read_a_shared_prefix_once_and_split_a_long_context():
    def tasks_of(spans, shares=True):
        batch = ForwardBatch.pack(spans)
        shape = shapes.shape_of(8, 2, 64, torch.float32, DEVICE)
        tables = attention.attention_metadata(RowContexts(batch.context, batch.starts, batch.positions), shape, shares)[
            1:3
        ]
        return np.concatenate([table[1 : 1 + table[0, 0]] for table in tables])

    spans = [SequenceRows([0], np.array([*range(500), 500 + number], np.int32), ()) for number in range(16)]
    assert [sum(high - low for *_, low, high, _ in tasks_of(spans, on)) for on in (True, False)] == [516, 16 * 501]
    assert len(tasks_of([SequenceRows([0], np.arange(20_000, dtype=np.int32), ())])) >= 8


@pytest.mark.parametrize("kind", [TritonKernels, TorchKernels])
@pytest.mark.parametrize("size", [1, 257, 1500])
def test_triton_sampling_gives_the_hosts_tokens(kind, size, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", 512)
    random, rows = np.random.default_rng(size), 40
    logits = random.normal(scale=3, size=(rows, size)).astype(np.float32)
    logits[::2] = logits[::2].round()  # Ties, as bfloat16 makes them.
    logits[1, -1], logits[3, 0], logits[5, :-1] = np.nan, np.inf, -np.inf
    allowed = random.random((4, size + -size % 32)) < np.array([[0], [0.02], [0.5], [1]])
    masks, mask_rows = np.packbits(allowed, 1, "little").view(np.uint32), random.integers(-1, 4, (rows, 2), np.int32)
    choices = (
        [0, 0.3, 1, 50],
        [0, 0, 1, 7, 9999],
        [1, 1, 0, 0.3, 0.9],
        [0, 0, 0.05, 1],
        [0, 1 - 2**-24, *random.random(9)],
    )
    settings = np.array([[random.choice(one) for one in choices] for _ in range(rows)], np.float32)
    drawn = kind(DEVICE, torch.float32).sample(*upload([logits.copy(), masks, mask_rows, settings], DEVICE)).T.tolist()
    for (token, ending, wish), row, (index, second), (temperature, top_k, top_p, min_p, noise) in zip(
        drawn, logits, mask_rows, settings.tolist(), strict=True
    ):
        if (row < np.inf).all():
            assert (ending, wish) == (NO_TOKEN if second < 0 else on_host.likeliest(row, masks[second]), row.argmax())
        # The host sums in float64, so a draw that is this close to a boundary may fall on either side.
        low, high = (
            on_host.sample(row.copy(), None if index < 0 else masks[index], temperature, int(top_k), top_p, min_p, near)
            for near in (max(noise - 1e-5, 0), min(noise + 1e-5, 1 - 1e-15))
        )
        assert low <= token <= high and (token == NO_TOKEN or index < 0 or allowed[index, token])


def test_triton_kernels_pass_the_start_up_check(pair):
    check_kernels(*pair, ModelDimensions(1, 48, 100, 4, 2, 12, 1e-5, (None,)), 300)
    assert pair[0].name != pair[1].name
