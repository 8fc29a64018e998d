from collections import defaultdict
from random import Random

import numpy as np
import pytest

from compiler_service import compile_grammar
from decode_service.engine.engine import Engine
from decode_service.engine.messages import Capacity, Failure, Plan, Request, Sampling
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.decoder import Decoder
from shared import Vocabulary
from tests.support.matching import BYTES
from tests.support.schemas import is_valid

STOP = frozenset({256})


class Checksum:
    """A model whose logits depend on every slot that a row reads, and which insists that each holds what it should."""

    def __init__(self):
        self.pool, self.passes = {}, []

    def __call__(self, batch):
        assert len(set(batch.slots)) == len(batch.slots)
        rows = list(zip(batch.tokens.tolist(), batch.positions, batch.starts, batch.slots, strict=True))
        for token, position, start, slot in rows:
            self.pool[slot] = (*(self.pool[batch.context[start + position - 1]] if position else ()), token)
        for _, position, start, slot in rows:
            context = batch.context[start : start + position + 1]
            assert [self.pool[each] for each in context] == [self.pool[slot][: n + 1] for n in range(position + 1)]
        self.passes.append(len(rows))
        logits = np.full((len(batch.wanted), 257), -30, np.float32)
        for row, wanted in enumerate(batch.wanted):
            logits[row, 97:100] = np.random.default_rng(self.pool[batch.slots[wanted]]).normal(size=3)
        return logits


def plan(source, kind="regex", **options):
    return Plan(str(source), compile_grammar(source, kind, **options).to_bytes())


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    events = defaultdict(list)
    while not engine.is_idle:
        for event in engine.step().events:
            events[event.id].append(event)
    return events


def reply(events):
    return bytes(token.id for event in events for token in event.tokens if token.id < 256)


@pytest.mark.parametrize("seed", range(12))
def test_a_small_pool_keeps_its_books_and_its_replies_under_aborts_preemption_and_wrong_drafts(seed):
    random = Random(seed)
    engine = Engine(Checksum(), BYTES, Capacity(64, 64, sequences=8, rows=random.choice([3, 16, 64])))
    scheduler, cache = engine.scheduler, engine.scheduler.cache
    stems, grammar = [random.choices(b"abc", k=20) for _ in range(3)], plan("(a|bc)*cc")
    requests, aborted, events, several = [], set(), defaultdict(list), 0
    while len(requests) < 60 or not engine.is_idle:
        if len(requests) < 60 and random.random() < 0.4:
            prompt = random.choice(stems)[: random.randint(1, 20)] + random.choices(b"abc", k=random.randrange(4))
            sampling = Sampling(
                random.randint(1, 64 - len(prompt)),
                temperature=random.random(),
                seed=random.randrange(3),
                stop_tokens=STOP,
            )
            requests.append(
                Request(
                    len(requests),
                    prompt,
                    sampling,
                    random.choice([None, None, grammar]),
                    0,
                    random.choice(["", "salt"]),
                )
            )
            engine.add(requests[-1])
        if (live := [*scheduler.running, *scheduler.waiting]) and random.random() < 0.03:
            aborted.add(victim := random.choice(live).request.id)
            engine.remove(victim)
        for sequence in scheduler.running:
            sequence.draft = random.choices(b"abc", k=random.randrange(4))
        for event in engine.step().events:
            events[event.id].append(event)
            several += len(event.tokens) > 1
        leases = [sequence.lease for sequence in (*scheduler.running, *scheduler.waiting)]
        cache.audit(leases)
        assert cache.free + cache.evictable + len({slot for lease in leases for slot in lease.slots}) == 64
    assert cache.free + cache.evictable == 64
    assert scheduler.preemptions and aborted and several
    for request in requests:
        if request.id not in aborted:
            alone = finish(Engine(Checksum(), BYTES, Capacity(64, 64)), request)[request.id]
            assert (reply(events[request.id]), events[request.id][-1].finish) == (reply(alone), alone[-1].finish)


@pytest.mark.parametrize("rows", [32, 512])
def test_a_hundred_simultaneous_requests_compute_their_cold_prefix_once(rows, tiny_model):
    checkpoint, passes = Checkpoint.find(str(tiny_model)), []
    _, vocabulary = checkpoint.tokenizer()
    decoder = Decoder(checkpoint, len(vocabulary), 2000)
    engine = Engine(
        lambda batch: passes.append(len(batch.tokens)) or decoder(batch), vocabulary, Capacity(512, 2000, 100, rows)
    )
    prefix = Random(0).choices(range(256), k=100)
    events = finish(engine, *(Request(n, [*prefix, n, 7, 8], Sampling(max_tokens=2)) for n in range(100)))
    assert sum(passes) == 100 + 100 * (3 + 1)
    assert len(passes) <= 500 // rows + 4
    assert [events[n][-1].cached_tokens for n in range(100)] == [0] + [100] * 99


def test_generated_text_is_cached_too_but_not_across_salts():
    engine = Engine(Checksum(), BYTES, Capacity(64, 64))
    longer = [1, 2, 3, *reply(finish(engine, Request(0, [1, 2, 3], Sampling(max_tokens=5)))[0]), 4]
    events = finish(engine, *(Request(n, longer, Sampling(1), cache_salt=salt) for n, salt in enumerate(["", "other"])))
    assert [events[n][0].cached_tokens for n in range(2)] == [7, 0]


def test_eviction_takes_the_end_of_what_was_used_longest_ago():
    engine = Engine(Checksum(), BYTES, Capacity(20, 20))

    def cached(token, length):
        return finish(engine, Request(0, [token] * length, Sampling(1)))[0][0].cached_tokens

    assert [cached(1, 8), cached(2, 8), cached(1, 8), cached(3, 7), cached(1, 8), cached(2, 8)] == [0, 0, 7, 0, 7, 4]


def test_a_request_joins_and_leaves_a_running_batch():
    model = Checksum()
    engine = Engine(model, BYTES, Capacity(64, 64))
    engine.add(Request(0, [1, 2], Sampling(max_tokens=5)))
    engine.step()
    events = finish(engine, Request(1, [3, 4, 5], Sampling(max_tokens=9), plan("xy")))
    assert model.passes == [2, 4, 2, 1, 1]
    assert (reply(events[1]), events[1][-1].finish, events[0][-1].finish) == (b"xy", "stop", "length")


def test_a_broken_or_unspellable_grammar_fails_its_own_request_only():
    vocabulary = Vocabulary([b"" if text == b"x" else text for text in BYTES.tokens], STOP)
    plans = [Plan("broken", b"nonsense"), plan("ax"), plan("ab")]
    events = finish(
        Engine(Checksum(), vocabulary, Capacity(64, 64)),
        *(Request(n, [1], Sampling(5), p) for n, p in enumerate(plans)),
    )
    assert [type(events[n][-1]) for n in range(2)] == [Failure, Failure]
    assert reply(events[2]) == b"ab"


@pytest.mark.parametrize(
    ("favourite", "schema"), [("\n", {"type": "array", "items": False}), ("7", {"type": "number"})]
)
def test_a_stubborn_model_still_reaches_the_end(favourite, schema):
    request = Request(
        0,
        [1],
        Sampling(60, temperature=0, logit_bias={ord(favourite): 100, 256: 50}, stop_tokens=STOP),
        plan(schema, "json_schema"),
    )
    events = finish(Engine(Checksum(), BYTES, Capacity(64, 64)), request)[0]
    assert events[-1].finish == "stop"
    assert is_valid(schema, reply(events).decode())
