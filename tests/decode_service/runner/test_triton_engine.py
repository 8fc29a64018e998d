"""The whole engine through the Triton kernels, token for token with the torch path."""

from collections import Counter

import pytest
import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import CapacityConfig, FeatureConfig, HardwareConfig
from decode_service.engine.messages import EngineRequest, SamplingParams, TokenOrigin
from decode_service.kernels.gpu import pointwise
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.runner import cuda_graphs
from decode_service.startup import loading
from decode_service.startup.setup import RankSetup
from guiderail_shared.runtime.errors import StartupError
from tests.support.devices import DEVICE, HALF, capture_again, device_engine
from tests.support.engines import Always, compiled, engine_of, finish, tokens_of
from tests.support.families import save_case
from tests.support.models import runner_of, save_tiny_model

TRITON, TORCH = TritonKernels(DEVICE, torch.float32), TorchKernels(DEVICE, torch.float32)


def traffic(vocabulary):
    grammar, prefix = (
        compiled("[ab]{2}: (yes|no) [0-9]{40}|[ab]{2}: (yes|no) [0-9]{3}", vocabulary=vocabulary),
        [*range(40)],
    )
    samplings = [
        (SamplingParams(6, temperature=0), None),
        (SamplingParams(13, temperature=0, top_logprobs=2), grammar),
        (SamplingParams(12, temperature=0.9, top_k=5, top_p=0.9, seed=1), grammar),
        (SamplingParams(7, min_p=0.1, repetition_penalty=1.3, presence_penalty=0.5, logit_bias={7: 9}), None),
    ]
    return [EngineRequest(n, [*prefix, *[n] * n], *own, closes=bool(own[1])) for n, own in enumerate(samplings)]


def assert_same(events, expected):
    for number, own in expected.items():
        ours, theirs = tokens_of(events[number]), tokens_of(own)
        assert [token.id for token in ours] == [token.id for token in theirs]
        for token, other in zip(ours, theirs, strict=True):
            assert token.logprob == pytest.approx(other.logprob, abs=1e-3)
            assert dict(token.alternatives) == pytest.approx(dict(other.alternatives), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}),
        pytest.param("gemma2", {"sliding_window": 30, "attn_logit_softcapping": 2.0}, marks=pytest.mark.slow),
    ],
)
def test_triton_and_torch_give_the_tokens_of_the_cpu(family, options, tmp_path):
    checkpoint = Checkpoint.find(str(save_tiny_model(tmp_path, family, **options)))
    _, vocabulary = checkpoint.tokenizer()
    on_torch = finish(device_engine(checkpoint, TORCH)[0], *traffic(vocabulary))
    assert_same(finish(device_engine(checkpoint, TRITON)[0], *traffic(vocabulary)), on_torch)
    on_host = engine_of(runner_of(checkpoint, len(vocabulary), 8192), vocabulary)
    plain = [request for request in traffic(vocabulary) if not request.snapshot]
    assert_same(on_torch, finish(on_host, *plain))


def test_triton_graphs_drafts_and_overlap_change_no_token_and_upload_each_mask_once(tiny_model, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "BUCKETS", (2, 8, 16))
    checkpoint, replays, stage = Checkpoint.find(str(tiny_model)), Counter(), cuda_graphs.CudaGraph.stage
    _, vocabulary = checkpoint.tokenizer()
    engine, executor = device_engine(checkpoint, TRITON, graphs=True, overlap=Always(), free_rows=500)
    monkeypatch.setattr(
        cuda_graphs.CudaGraph, "stage", lambda graph, batch: replays.update([graph.rows]) or stage(graph, batch)
    )
    events = finish(engine, *traffic(vocabulary))
    assert_same(events, finish(device_engine(checkpoint, TORCH)[0], *traffic(vocabulary)))
    assert {token.origin for own in events.values() for token in tokens_of(own)} == set(TokenOrigin)
    assert len(replays) > 1
    assert 0 < executor.uploaded_masks <= executor.masks.serials.sum()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_5_text alone", "lfm2", "gemma4_text"])
def test_states_and_several_shapes_of_attention_work_under_graphs_drafts_and_overlap(case, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "BUCKETS", (4, 16))
    checkpoint = Checkpoint.find(str(save_case(tmp_path, case)))
    requests = traffic(checkpoint.tokenizer()[1])[1:]
    engine, _ = device_engine(checkpoint, TRITON, graphs=True, overlap=Always(), free_rows=500)
    assert_same(
        finish(engine, *requests), finish(device_engine(checkpoint, TORCH, shares_prefixes=False)[0], *requests)
    )


def test_triton_graphs_that_miss_their_inputs_fail_their_check(tiny_model, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "BUCKETS", (4,))
    engine, executor = device_engine(Checkpoint.find(str(tiny_model)), TRITON)
    parts = executor._runner.model, executor._runner.page_table, engine.scheduler._capacity
    cuda_graphs.CudaGraphs(*parts, capture_again, TensorParallelGroup()).check()
    with pytest.raises(ArithmeticError, match="graph of 4 rows"):
        cuda_graphs.CudaGraphs(*parts, lambda run: run().clone, TensorParallelGroup()).check()
    executor.capture_graphs([4], capture_again)
    with pytest.raises(ArithmeticError, match="graph that samples 4 rows"):
        executor.capture_graphs([4], lambda run: run().clone)


def test_a_step_that_only_samples_does_so_in_a_graph(tiny_model):
    checkpoint, counts = Checkpoint.find(str(tiny_model)), []
    _, vocabulary = checkpoint.tokenizer()
    grammar = compiled("[a-z]{3}-[0-9]{4}", vocabulary=vocabulary)
    settings = [SamplingParams(4 + 2 * n, temperature=n % 2, top_p=0.9, seed=n) for n in range(6)]
    requests = [EngineRequest(n, [n + 1] * 3, own, grammar if n % 3 else None) for n, own in enumerate(settings)]
    engine, executor = device_engine(checkpoint, TORCH, overlap=Always())
    graphs = executor.capture_graphs([2, 4], capture_again)
    executor.graphs, sample = graphs, graphs.sample
    graphs.sample = lambda hidden, *others: counts.append(len(hidden)) or sample(hidden, *others)
    assert_same(finish(engine, *requests), finish(device_engine(checkpoint, TORCH)[0], *requests))
    assert {3, 4} <= set(counts) <= {1, 2, 3, 4}


def test_the_sampler_gets_16_bit_logits_unless_they_are_adjusted(tiny_model, monkeypatch):
    kernels, given = TorchKernels(DEVICE, HALF), []
    monkeypatch.setattr(kernels, "sample", lambda logits, *rest: given.append(logits) or TORCH.sample(logits, *rest))
    for bias in ({}, {7: 1e-5}):
        engine, _ = device_engine(Checkpoint.find(str(tiny_model)), kernels)
        finish(engine, EngineRequest(0, [1, 2], SamplingParams(1, logit_bias=bias)))
    plain, biased = given
    assert plain.dtype == HALF and (biased - plain).nonzero().tolist() == [[0, 7]]


def test_triton_that_was_asked_for_is_served_only_if_it_passes_its_check(tiny_model, monkeypatch):
    checkpoint = Checkpoint.find(str(tiny_model))
    tokenizer, vocabulary = checkpoint.tokenizer()
    options = (
        CapacityConfig(max_num_batched_tokens=16, kv_cache_memory_bytes=1 << 20),
        HardwareConfig("triton"),
        FeatureConfig(drafts=False),
    )
    setup = RankSetup(checkpoint, vocabulary, tokenizer.backend_tokenizer, *options)
    engine = loading.start_engine(setup, loaded := loading.load(setup))
    description = loading.describe(setup, loaded)
    assert "Triton kernels" in description and ("CUDA graphs" in description) == (DEVICE.type == "cuda")
    assert len(tokens_of(finish(engine, EngineRequest(0, [1, 2], SamplingParams(3)))[0])) == 3
    monkeypatch.setattr(pointwise, "act_and_mul", lambda gate_up, _: gate_up.chunk(2, 1)[1])
    with pytest.raises(StartupError, match=r"Triton kernels, asked for by name, .* the activation is off"):
        loading.load(setup)
