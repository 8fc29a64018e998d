"""A step's kernels against their slow twin: an engine in which Python decides every token, one request at a time."""

import itertools
import subprocess
import sys
from dataclasses import replace
from functools import cache
from inspect import getmodule
from random import Random
from zlib import crc32

import numpy as np
import pytest
from numba.extending import is_jitted

from decode_service.config import Capacity
from decode_service.engine.messages import EngineRequest, ReasoningParams, RequestFailure, SamplingParams
from decode_service.engine.persistent_batch import PersistentBatch
from decode_service.engine.sequence import Sequence
from decode_service.engine.structured import mask_pool
from decode_service.engine.structured.grammar import EngineGrammar
from decode_service.engine.structured.reply import ReplyState
from decode_service.startup import loading
from tests.support.engines import Always, Flat, compiled, constrained, engine_of, finish, reply, tokens_of
from tests.support.paths import ROOT
from tests.support.scripts import END, PIECES, Scripted, asking, closed, encode
from tests.support.seeds import seeds

THINK, ANSWER = ord("<"), ord(">")
LIKELY = [END, THINK, ANSWER, *encode('", "name"Lima}25,]0a')]
SOURCES = [
    (closed(name={"type": "string", "maxLength": 9}, n={"type": "integer", "maximum": 300}), "json_schema"),
    ({"type": "array", "items": {"enum": ["Lima", "Main street", 25]}, "minItems": 2}, "json_schema"),
    ("(Lima|a[0-9]+ wide)+", "regex"),
    ("[0-9]*", "regex"),
]


class Whimsical:
    """A model whose logits follow from its context, and mostly from the last two tokens, so that drafts often hold.

    It reads slots from its own copy of the page table, which gets only what a batch says has changed.
    """

    def __init__(self):
        self._stored, self._table = np.zeros(1 << 14, np.int32), np.full(1 << 16, -1, np.int32)
        self.changes = []

    def __call__(self, batch):
        self._stored[batch.slots], self._table[batch.changed] = batch.tokens, batch.context[batch.changed]
        self.changes.append(len(batch.changed))
        logits = np.zeros((len(batch.wanted), len(PIECES)), np.float32)
        for own, row in zip(logits, batch.wanted, strict=True):
            context = self._stored[self._table[batch.starts[row] :][: batch.positions[row] + 1]]
            own += np.random.default_rng(crc32(context)).normal(size=len(own)) / 2
            own[LIKELY] += 4 + 2 * np.random.default_rng(crc32(context[-2:])).normal(size=len(LIKELY))
        return logits


@cache
def snapshots():
    return [None, *(asking(0, *source).snapshot for source in SOURCES)]


def random_request(random, number):
    def sometimes(*values, otherwise=None):
        return random.choice(values) if random.random() < 0.25 else otherwise

    sampling = SamplingParams(
        random.randint(24, 50),
        min_tokens=sometimes(3, 20, otherwise=0),
        temperature=random.choice([0, 0, 0.8]),
        top_k=sometimes(3, otherwise=0),
        seed=number,
        repetition_penalty=sometimes(1.5, otherwise=1),
        presence_penalty=sometimes(0.5, otherwise=0),
        logit_bias=sometimes({END: -3}, {THINK: 4}, otherwise={}),
        stop_tokens=frozenset({END, *sometimes([ord("0")], otherwise=[])}),
        top_logprobs=sometimes(0, 2),
    )
    prompt, snapshot = [7] * random.choice([1, 12]) + random.choices(LIKELY, k=3), random.choice(snapshots())
    return EngineRequest(
        number,
        prompt,
        sampling,
        snapshot,
        closes=random.random() < 0.8,
        has_prose=bool(snapshot) and random.random() < 0.25,
        reasoning=sometimes(ReasoningParams(THINK, (ANSWER, 10), 6), ReasoningParams(None, (ANSWER,), 99)),
        scored_from=None if sampling.top_logprobs is None else random.choice([None, 1]),
        reports_wishes=random.random() < 0.5,
    )


def outcome(events):
    tokens = [token._replace(origin=token.origin == "forced") for token in tokens_of(events)]
    return tokens, events[-1].finish, events[-1].is_closed


@pytest.mark.parametrize("seed", seeds(6))
def test_kernels_decide_as_python_does_while_tables_are_emptied_and_masks_evicted(seed, monkeypatch):
    random, clear, cleared = Random(seed), PersistentBatch.clear_transitions, []
    requests = [random_request(random, number) for number in range(60)]
    monkeypatch.setattr(mask_pool, "_FEWEST_ROWS", 3 * 16 if seed % 2 else 1024)
    monkeypatch.setattr(PersistentBatch, "clear_transitions", lambda batch: cleared.append(clear(batch)))
    capacity = Capacity(70, random.choice([150, 999]), 6, 16, grammar_cache_bytes=1 << 20 if seed % 2 else 1 << 28)
    options = {"free_rows": random.choice([20, 500]), "overlap": Always() if seed % 3 else None}
    engine = engine_of(Whimsical(), PIECES, capacity, encode=encode, **options)
    events = finish(engine, *requests)
    assert bool(cleared) == (engine._executor.masks.serials.max() > 1) == bool(seed % 2)

    routine = ReplyState.routine.fget
    monkeypatch.setattr(ReplyState, "routine", property(lambda own: (0, routine(own)[1])))
    twin = engine_of(Whimsical(), PIECES, Capacity(70, 999), encode=encode)
    for request in requests:
        assert outcome(events[request.id]) == outcome(finish(twin, request)[request.id]), request


def test_python_decides_no_token_of_a_reply_that_has_been_written_before(monkeypatch):
    engine, decide, decided = engine_of(Scripted('{"name": "Main street", "n": 25}'), PIECES), Sequence.decide, []
    monkeypatch.setattr(Sequence, "decide", lambda *own: decided.append(decide(*own)))
    request = asking(0, SOURCES[0][0] | closed(name="string", n="integer"))
    tokens = tokens_of(finish(engine, request)[0])
    assert len(decided) == len(tokens) > 9
    assert tokens_of(finish(engine, request)[0]) == tokens
    assert len(decided) == len(tokens)


def test_the_page_table_is_sent_only_new_slots():
    engine = engine_of(model := Whimsical(), PIECES, Capacity(400, 999))
    for last in (1, 2):
        finish(engine, EngineRequest(0, [7] * 300 + [last], SamplingParams(4)))
    assert model.changes == [301, 1, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(("prompt", "max_tokens"), [(0, 1), (60, 5), (999, 1)])
def test_a_request_that_would_overrun_its_seat_fails_alone(prompt, max_tokens):
    fitting = constrained(0, compiled("a+"), 63, logit_bias={97: 99})
    other = replace(constrained(1, None, max_tokens), prompt=[1] * prompt)
    events = finish(engine_of(Flat(), capacity=Capacity(64, 999)), fitting, other)
    assert (reply(events[0]), type(*events[1])) == (b"a" * 63, RequestFailure)


def test_a_steps_events_can_be_shared_out_by_id():
    engine = engine_of(Flat(), encode=lambda text: list(text.encode()))
    for number in range(7):
        engine.add(constrained(number, compiled("a" if number < 2 else "[ab]"), 1, top_logprobs=number % 3 or None))
    output = engine.step()
    even, odd = (output.share(index, 2).events for index in (0, 1))
    assert [sorted(event.id for event in events) for events in (even, odd)] == [[0, 2, 4, 6], [1, 3, 5]]
    assert sorted(even + odd) == sorted(output.events)


@pytest.mark.slow
def test_warming_up_compiles_every_kernel_of_a_step():
    program = f"from {__name__} import kernels_compiled_late; print(kernels_compiled_late())"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "[]\n"


def kernels_compiled_late():
    def compiled_kernels():
        modules = [module for name, module in sys.modules.items() if name.startswith("decode_service.engine.")]
        own = (
            one for module in modules for one in vars(module).values() if is_jitted(one) and getmodule(one) is module
        )
        return {(one.__name__, types) for one in own for types in one.signatures}

    random, capacity = Random(0), Capacity(70, 999)
    engine = engine_of(Whimsical(), PIECES, capacity, encode=encode, free_rows=50, overlap=Always())
    loading._warm_up(engine, capacity)
    warm = compiled_kernels()
    finish(engine, *(random_request(random, number) for number in range(60)))
    assert len(warm) > 10
    return sorted(name for name, _ in compiled_kernels() - warm)


def test_a_share_of_the_requests_can_be_ended_wherever_they_are():
    engine = engine_of(Flat(), capacity=Capacity(64, 999, max_num_seqs=2))
    for number in range(6):
        engine.add(EngineRequest(number, [1], SamplingParams(9)))
        if number == 3:
            engine.step()
    engine.remove_share(1, 2)
    assert sorted(finish(engine)) == [0, 2, 4]


def test_a_fault_in_a_nodes_redirect_fails_its_request_and_one_in_its_guess_does_not(monkeypatch):
    request, jump, calls = constrained(0, compiled("[ab]"), 1), EngineGrammar.jump, itertools.count()
    with monkeypatch.context() as patch:  # The first jump opens the reply. Any other at its start is a guess.
        patch.setattr(EngineGrammar, "jump", lambda *own: 1 / 0 if next(calls) and own[2] is None else jump(*own))
        assert reply(finish(engine_of(Flat(), free_rows=9), request)[0]) in (b"a", b"b")
    monkeypatch.setattr(EngineGrammar, "redirect", lambda *_: 1 / 0)
    assert finish(engine_of(Flat()), request)[0] == [RequestFailure(0, "division by zero")]
