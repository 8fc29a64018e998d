from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from compiler_service import compile_grammar
from decode_service.batch import ForwardBatch, SequenceRows
from decode_service.engine.messages import EngineRequest, RequestFailure, SamplingParams
from decode_service.engine.sampling import SamplingRow
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.runner.host_executor import HostExecutor
from guiderail_shared.masks.builder import Mask
from shared import Matcher
from tests.support.engines import as_bytes, compiled, constrained, engine_of, finish, tokens_of
from tests.support.matching import BYTES

LOGITS = np.random.default_rng(0).normal(scale=3, size=257).astype(np.float32)
BEST, SECOND = np.argsort(-LOGITS)[:2].tolist()
MASKS, BATCH = MaskPool(257), ForwardBatch.pack([SequenceRows([0], np.zeros(1, np.int32), [0])])


def pick(prompt=(0,), generated=(), regex=None, choice=0, **options):
    mask = regex and Mask(Matcher(compile_grammar(regex, "regex"), BYTES).mask().copy(), b"")
    launched = HostExecutor(lambda _: LOGITS[None].copy(), MASKS).launch(BATCH)
    launched.sample(
        [
            SamplingRow.of(
                EngineRequest(0, list(prompt), SamplingParams(9, **options), choice=choice),
                prompt,
                generated,
                None,
                mask,
            )
        ]
    )
    return launched.result(0).token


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
    counts = Counter(pick([BEST], seed=seed, **options) for seed in range(3000))
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 3000 - expected[token]) for token in range(257)) < 0.03


def test_each_choice_and_position_has_its_own_noise():
    assert len({pick(temperature=5, seed=-1) for _ in range(9)}) == 1
    assert len({pick(temperature=5, choice=choice) for choice in range(9)}) > 4
    assert len({pick(temperature=5, generated=[0] * count) for count in range(9)}) > 4


def test_penalties_count_generated_tokens_only():
    gap = float(LOGITS[BEST] - LOGITS[SECOND])
    assert pick([BEST], [0], temperature=0, presence_penalty=2 * gap) == BEST
    assert pick([0], [BEST, BEST], temperature=0, presence_penalty=0.7 * gap) == BEST
    assert pick([0], [BEST, BEST], temperature=0, frequency_penalty=0.7 * gap) == SECOND


def test_the_grammar_overrules_cut_offs_bias_and_min_tokens():
    assert pick(regex="q", top_k=1, top_p=0.1, logit_bias={ord("q"): -100, 256: 100}) == ord("q")
    stopping = {"min_tokens": 5, "stop_tokens": frozenset({256}), "logit_bias": {256: 100}}
    assert (pick(regex="q?", **stopping), pick(regex="()", **stopping)) == (ord("q"), 256)


def test_log_probabilities_are_taken_before_the_mask_and_cover_forced_tokens():
    engine = engine_of(lambda batch: np.tile(LOGITS, (len(batch.wanted), 1)), encode=as_bytes)
    tokens = tokens_of(finish(engine, constrained(0, compiled("ab[cd]ef+gh"), 7, top_logprobs=2))[0])
    expected = torch.tensor(LOGITS).log_softmax(0)
    assert [token.logprob for token in tokens] == pytest.approx(expected[[token.id for token in tokens]], abs=1e-5)
    assert [[top for top, _ in token.alternatives] for token in tokens] == [[BEST, SECOND]] * 7


def test_logits_that_are_not_numbers_are_an_error():
    (event,) = finish(engine_of(lambda _: LOGITS[None] * np.nan), EngineRequest(0, [1], SamplingParams(9)))[0]
    assert isinstance(event, RequestFailure) and "not finite" in event.message
