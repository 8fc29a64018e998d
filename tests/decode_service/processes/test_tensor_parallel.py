"""Ranks as real processes on gloo."""

import asyncio

import psutil
import pytest

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.config import CapacityConfig, FeatureConfig, HardwareConfig
from decode_service.engine.messages import EngineRequest, SamplingParams
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.processes.engine_client import EngineClient
from decode_service.processes.errors import EngineDeadError
from decode_service.startup.setup import RankSetup
from guiderail_shared.runtime.errors import StartupError
from tests.support.engines import compiled, engine_of, finish, tokens_of
from tests.support.models import runner_of, save_tiny_model
from tests.support.ranks import run_on_two_ranks


def sizes_of(heads, kv_heads):
    return ModelDimensions(1, 64, 101, heads, kv_heads, 8, 0)


@pytest.mark.parametrize(("heads", "kv_heads", "count"), [(32, 8, 1), (32, 8, 8), (9, 3, 2), (14, 2, 4), (8, 1, 3)])
def test_the_ranks_share_out_every_head_with_its_own_keys(heads, kv_heads, count):
    groups = [TensorParallelGroup(rank, count) for rank in range(count)]
    shares = [group.shard(sizes_of(heads, kv_heads)) for group in groups]
    assert [head for share in shares for head in share.heads] == list(range(heads))
    assert [unit for group in groups for unit in group.part(101)] == list(range(101))
    assert all({head * kv_heads // heads for head in share.heads} == set(share.kv_heads) for share in shares)


@pytest.mark.parametrize(("heads", "kv_heads", "count"), [(9, 3, 4), (4, 2, 6)])
def test_ranks_that_cannot_share_the_heads_are_refused(heads, kv_heads, count):
    with pytest.raises(StartupError, match=f"--tp {count} cannot"):
        TensorParallelGroup(0, count).shard(sizes_of(heads, kv_heads))


@pytest.mark.parametrize(
    ("kernels", "overlaps", "options"),
    [
        (
            "numba",
            False,
            {"num_attention_heads": 6, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True},
        ),
        ("torch", True, {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    ],
)
async def test_two_ranks_give_the_tokens_of_one_and_fail_together(kernels, overlaps, options, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    checkpoint = Checkpoint.find(str(save_tiny_model(tmp_path, **options)))
    tokenizer, vocabulary = checkpoint.tokenizer()
    grammar = compiled("[a-z]{5}[0-9]{4}", vocabulary=vocabulary)
    requests = [
        EngineRequest(
            n, [*range(50), *[n] * n], SamplingParams(20, temperature=n // 2, seed=n), grammar if n % 2 else None
        )
        for n in range(4)
    ]
    expected = finish(engine_of(runner_of(checkpoint, len(vocabulary), 8192), vocabulary), *requests)
    settings = (
        CapacityConfig(max_num_batched_tokens=32, kv_cache_memory_bytes=1 << 20),
        HardwareConfig(kernels, "float32", tensor_parallel_size=2),
        FeatureConfig(overlapped_all_reduce=overlaps),
    )
    before = set(psutil.Process().children())
    async with EngineClient.start(2, lambda report: None) as engine:
        await engine.load(RankSetup(checkpoint, vocabulary, tokenizer.backend_tokenizer, *settings))
        with engine.running(requests, lambda _: None) as queue:
            events = []
            while sum(bool(event.finish) for event in events) < len(requests):
                events.append(await queue.get())
        for number, own in expected.items():
            ours = tokens_of(event for event in events if event.id == number)
            assert [token.id for token in ours] == [token.id for token in tokens_of(own)]
        max(set(psutil.Process().children()) - before, key=lambda child: (child.create_time(), child.pid)).kill()
        assert await asyncio.wait_for(engine.failure, 10) == "rank 1 of the engine has ended"
        with engine.running(requests[:1], lambda _: None) as queue, pytest.raises(EngineDeadError):
            await queue.get()
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_failure_on_one_rank_is_raised_on_both_and_leaves_them_in_step(tiny_model, tmp_path):
    run_on_two_ranks("tests.decode_service.processes.failing_ranks", tmp_path, tiny_model)
