from collections import Counter
from random import Random

import numpy as np
import pytest
import torch
import transformers

from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.messages import EngineRequest, RequestFailure, SamplingParams
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.cpu.sampling import top_tokens
from decode_service.kernels.reference import TorchKernels
from decode_service.runner.device_executor import DeviceExecutor
from tests.support.devices import DEVICE
from tests.support.engines import Always, as_bytes, compiled, constrained, engine_of, finish, tokens_of
from tests.support.matching import BYTES

LOGITS = np.random.default_rng(0).normal(scale=3, size=257).astype(np.float32)
BEST, SECOND = np.argsort(-LOGITS)[:2].tolist()


def steady(batch, _=None):
    """A model whose logits are always the same."""
    return np.tile(LOGITS, (len(batch.wanted), 1))


def replies(*requests, engine=None):
    events = finish(engine or engine_of(steady), *requests)
    return [[token.id for token in tokens_of(events[request.id])] for request in requests]


def written(count, prompt=(0,), regex=None, choice=0, **options):
    grammar = regex and compiled(regex)
    return replies(EngineRequest(0, list(prompt), SamplingParams(count, **options), grammar, choice=choice))[0]


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 1.5}, [transformers.TemperatureLogitsWarper(1.5)]),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [transformers.TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"top_k": 10, "top_p": 0.8}, [transformers.TopKLogitsWarper(10), transformers.TopPLogitsWarper(0.8)]),
        ({"repetition_penalty": 1.3}, [transformers.RepetitionPenaltyLogitsProcessor(1.3)]),
    ],
)
def test_samples_follow_the_distribution_of_transformers(options, warpers):
    expected = transformers.LogitsProcessorList(warpers)(torch.tensor([[BEST]]), torch.tensor(LOGITS)[None]).softmax(1)[
        0
    ]
    requests = (EngineRequest(seed, [BEST], SamplingParams(1, seed=seed, **options)) for seed in range(3000))
    counts = Counter(token for (token,) in replies(*requests))
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 3000 - expected[token]) for token in range(257)) < 0.03


def test_each_choice_and_position_has_its_own_noise():
    assert len({written(1, temperature=5, seed=-1)[0] for _ in range(9)}) == 1
    assert len({written(1, temperature=5, choice=choice)[0] for choice in range(9)}) > 4
    assert len(set(written(9, temperature=5))) > 4


def test_penalties_count_generated_tokens_only():
    gap = float(LOGITS[BEST] - LOGITS[SECOND])
    assert written(1, [BEST], temperature=0, presence_penalty=2 * gap) == [BEST]
    assert written(3, temperature=0, presence_penalty=0.7 * gap) == [BEST, BEST, BEST]
    assert written(3, temperature=0, frequency_penalty=0.7 * gap) == [BEST, BEST, SECOND]


def penalized(request):
    """A greedy reply, with transformers' repetition penalty and OpenAI's formula for the others."""
    sampling, tokens = request.sampling, []
    repetition = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
    while len(tokens) < sampling.max_tokens:
        logits = repetition(torch.tensor([request.prompt + tokens]), torch.tensor(LOGITS)[None])[0].numpy()
        counts = np.bincount(tokens, minlength=len(LOGITS))
        tokens.append(
            int((logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)).argmax())
        )
    return tokens


@pytest.mark.parametrize("on_device", [False, True])
def test_penalties_see_every_token_through_drafts_overlap_preemption_and_reused_seats(on_device):
    random, capacity, options = Random(0), Capacity(64, 120, max_num_seqs=4), {"free_rows": 99, "overlap": Always()}
    strengths = {
        "repetition_penalty": (1.0, 1.2, 0.9),
        "presence_penalty": (0, 0.8, -0.3),
        "frequency_penalty": (0, 0.11),
    }
    requests = [
        EngineRequest(
            number,
            random.choices(np.argsort(-LOGITS)[:9].tolist(), k=random.randint(1, 12)),
            SamplingParams(40, temperature=0, **{name: random.choice(own) for name, own in strengths.items()}),
        )
        for number in range(16)
    ]
    engine = engine_of(steady, capacity=capacity, **options)
    if on_device:
        kernels = TorchKernels(DEVICE, torch.float32)
        executor = DeviceExecutor(
            lambda *own: torch.from_numpy(steady(*own)).to(DEVICE), kernels, MaskPool(257), capacity
        )
        engine = Engine(executor, BYTES, capacity, **options)
    assert replies(*requests, engine=engine) == list(map(penalized, requests))
    assert engine.scheduler.preemptions


def test_the_grammar_overrules_cut_offs_bias_and_min_tokens():
    assert written(1, regex="q", top_k=1, top_p=0.1, logit_bias={ord("q"): -100, 256: 100}) == [ord("q")]
    stopping = {"min_tokens": 5, "stop_tokens": frozenset({256}), "logit_bias": {256: 100}}
    assert (written(9, regex="q?", **stopping), written(9, regex="()", **stopping)) == ([ord("q")], [])
    assert written(9, regex="q*", **stopping) == [*b"qqqqq", 256]


def test_log_probabilities_are_taken_before_the_mask_and_cover_forced_tokens():
    engine = engine_of(steady, encode=as_bytes)
    tokens = tokens_of(finish(engine, constrained(0, compiled("ab[cd]ef+gh"), 7, top_logprobs=2))[0])
    expected = torch.tensor(LOGITS).log_softmax(0)
    assert [token.logprob for token in tokens] == pytest.approx(expected[[token.id for token in tokens]], abs=1e-5)
    assert [[top for top, _ in token.alternatives] for token in tokens] == [[BEST, SECOND]] * 7


def test_logits_that_are_not_numbers_are_an_error():
    (event,) = finish(engine_of(lambda _: LOGITS[None] * np.nan), EngineRequest(0, [1], SamplingParams(9)))[0]
    assert isinstance(event, RequestFailure) and "not finite" in event.message


@pytest.mark.parametrize("count", [0, 1, 16, 500])
def test_the_top_tokens_are_those_of_a_stable_sort(count):
    logits = np.random.default_rng(count).normal(size=300).round(1).astype(np.float32)
    logits[::7] = -np.inf
    assert top_tokens(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()
