from collections import defaultdict
from random import Random

import pytest

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import Capacity
from decode_service.engine.messages import EngineRequest, KeyedSnapshot, RequestFailure, SamplingParams, TokenOrigin
from decode_service.engine.scheduling.admission import PATIENCE
from decode_service.engine.scheduling.overlap import OverlapPolicy
from decode_service.engine.structured.grammar import EngineGrammar
from shared import Vocabulary
from tests.support.engines import Checksum, Flat, as_bytes, compiled, constrained, engine_of, finish, reply, tokens_of
from tests.support.matching import BYTES
from tests.support.models import runner_of
from tests.support.seeds import seeds

STOP = frozenset({256})


class Fickle(OverlapPolicy):
    def __init__(self, random):
        super().__init__()
        self._random = random

    @property
    def pays(self):
        return self._random.random() < 0.85


@pytest.mark.parametrize("seed", seeds(18))
def test_a_small_pool_keeps_its_books_and_its_replies_under_aborts_preemption_wrong_drafts_and_overlap(seed):
    random = Random(seed)
    capacity = Capacity(64, 64, max_num_seqs=8, max_num_batched_tokens=random.choice([12, 16, 64]))
    overlap = Fickle(random) if seed % 3 else None
    engine = engine_of(Checksum(), capacity=capacity, encode=as_bytes, free_rows=500, overlap=overlap)
    scheduler, cache = engine.scheduler, engine.scheduler.cache
    stems, grammars = [random.choices(b"abc", k=20) for _ in range(3)], [None, compiled("(a|bca|cbbb[ab])*cc")]
    requests, aborted, events, guesses = [], set(), defaultdict(list), 0
    while len(requests) < 60 or not engine.is_idle or scheduler.waiting:
        if len(requests) < 60 and random.random() < 0.4:
            prompt = random.choice(stems)[: random.randint(1, 20)] + random.choices(b"abc", k=random.randrange(4))
            options = {"temperature": random.choice([0, 0.3, 1]), "top_logprobs": random.choice([None, None, 1])}
            options["frequency_penalty"] = random.choice([0, 0, 0.1])
            sampling = SamplingParams(random.randint(2, 64 - len(prompt)), seed=seed, stop_tokens=STOP, **options)
            grammar, salt = random.choice(grammars), random.choice(["", "salt"])
            endings = {"closes": random.random() < 0.7, "has_prose": random.random() < 0.2}
            owner = {"caller": random.choice("ab"), "group": random.choice([None, 1, 2])}
            requests.append(
                EngineRequest(len(requests), prompt, sampling, grammar, cache_salt=salt, **endings, **owner)
            )
            engine.add(requests[-1])
        if (live := [*scheduler.running, *scheduler.waiting]) and random.random() < 0.03:
            aborted.add(victim := random.choice(live).request.id)
            engine.remove(victim)
        if paused := list(scheduler.waiting.paused):
            scheduler.pause(paused[0], random.random() < 0.7 and not engine.is_idle)
        elif live and random.random() < 0.03:
            scheduler.pause(random.choice(live).owner, True)
        report = engine.step()
        guesses += report.counts.get("guesses", 0)
        for event in report.events:
            events[event.id].append(event)
        leases = [*scheduler.leases(), *(sequence.lease for sequence in scheduler.waiting)]
        cache.audit(leases)
        assert cache.free + cache.evictable + len({slot for lease in leases for slot in lease.slots}) == 64
    assert cache.free + cache.evictable == 64
    drafted = sum(token.origin == TokenOrigin.DRAFTED for own in events.values() for token in tokens_of(own))
    assert scheduler.preemptions and aborted and 0 < drafted < guesses

    def outcome(own):
        return [token._replace(origin=None) for token in tokens_of(own)], own[-1].finish

    for request in requests:
        if request.id not in aborted:
            alone = finish(engine_of(Checksum(), encode=as_bytes), request)
            assert outcome(events[request.id]) == outcome(alone[request.id])


@pytest.mark.parametrize("rows", [32, 512])
def test_a_hundred_simultaneous_requests_compute_their_cold_prefix_once(rows, tiny_model):
    checkpoint, passes = Checkpoint.find(str(tiny_model)), []
    _, vocabulary = checkpoint.tokenizer()
    decoder = runner_of(checkpoint, len(vocabulary), 2000)
    engine = engine_of(
        lambda batch: passes.append(len(batch.tokens)) or decoder(batch), vocabulary, Capacity(512, 2000, 100, rows)
    )
    prefix = Random(0).choices(range(256), k=100)
    events = finish(engine, *(EngineRequest(n, [*prefix, n, 7, 8], SamplingParams(max_tokens=2)) for n in range(100)))
    assert sum(passes) == 100 + 100 * (3 + 1)
    assert len(passes) <= 500 // rows + 4
    assert [events[n][-1].cached_tokens for n in range(100)] == [0] + [100] * 99


def test_generated_text_is_cached_too_but_not_across_salts():
    engine = engine_of(Checksum())
    longer = [1, 2, 3, *reply(finish(engine, EngineRequest(0, [1, 2, 3], SamplingParams(max_tokens=5)))[0]), 4]
    events = finish(
        engine, *(EngineRequest(n, longer, SamplingParams(1), cache_salt=salt) for n, salt in enumerate(["", "other"]))
    )
    assert [events[n][0].cached_tokens for n in range(2)] == [7, 0]


def test_eviction_takes_the_end_of_what_was_used_longest_ago():
    engine = engine_of(Checksum(), BYTES, Capacity(20, 20))

    def cached(token, length):
        return finish(engine, EngineRequest(0, [token] * length, SamplingParams(1)))[0][0].cached_tokens

    assert [cached(1, 8), cached(2, 8), cached(1, 8), cached(3, 7), cached(1, 8), cached(2, 8)] == [0, 0, 7, 0, 7, 4]


def test_a_request_joins_and_leaves_a_running_batch():
    model = Checksum()
    engine = engine_of(model)
    engine.add(EngineRequest(0, [1, 2], SamplingParams(max_tokens=5)))
    engine.step()
    events = finish(engine, EngineRequest(1, [3, 4, 5], SamplingParams(max_tokens=9), compiled("xy")))
    assert model.passes == [2, 4, 2, 1, 1]
    assert (reply(events[1]), events[1][-1].finish, events[0][-1].finish) == (b"xy", "stop", "length")


def test_a_broken_or_unspellable_grammar_fails_its_own_request_only():
    vocabulary = Vocabulary([b"" if text == b"x" else text for text in BYTES.tokens], STOP)
    snapshots = [KeyedSnapshot("broken", b"nonsense"), compiled("ax"), compiled("ab")]
    events = finish(
        engine_of(Checksum(), vocabulary),
        *(EngineRequest(n, [1], SamplingParams(5), p) for n, p in enumerate(snapshots)),
    )
    assert [type(events[n][-1]) for n in range(2)] == [RequestFailure, RequestFailure]
    assert reply(events[2]) == b"ab"


def test_requests_that_share_a_prefix_or_a_grammar_go_first():
    engine, grammar = engine_of(Flat(), capacity=Capacity(64, 999, max_num_seqs=2)), compiled("[ab]{50}")
    engine.add(EngineRequest(0, [7] * 9, SamplingParams(50), grammar))
    engine.step()
    waiting = [([1, 1], None), ([2, 2], grammar), ([7, 7, 3], None), ([7] * 6, None)]
    events = finish(
        engine, *(EngineRequest(n, prompt, SamplingParams(1), own) for n, (prompt, own) in enumerate(waiting, 1))
    )
    assert [number for number in events if number] == [4, 3, 2, 1]


def test_a_request_with_no_affinity_does_not_starve():
    engine, served = engine_of(Flat(), capacity=Capacity(64, 999, max_num_seqs=1)), []
    finish(engine, EngineRequest(0, [7] * 9, SamplingParams(1)))
    engine.add(EngineRequest(-1, [1, 2], SamplingParams(1)))
    for number in range(2 * PATIENCE):
        engine.add(EngineRequest(number, [7] * 9, SamplingParams(1)))
        served += [event.id for event in engine.step().events]
    assert served.index(-1) == PATIENCE


def test_a_slow_mask_holds_up_its_own_request_only(monkeypatch):
    now, mask, flat = [0.0], EngineGrammar.mask, Flat()

    def taking(seconds, function):
        return lambda *arguments: now.append(now[-1] + seconds) or function(*arguments)

    monkeypatch.setattr(EngineGrammar, "mask", taking(0.5, mask))
    engine, slow = engine_of(taking(0.01, flat), clock=lambda: now[-1]), compiled("[ab]{40}")
    for request in (constrained(0, slow, 50), constrained(1, slow, 50), EngineRequest(2, [1], SamplingParams(1000))):
        engine.add(request)
    while not any(event.id == 2 and event.finish for event in engine.step().events):
        pass
    assert now[-1] < 1.4 * 1000 * 0.01
    assert all(events[-1].finish == "stop" for events in finish(engine).values())


def test_memory_levels_off_under_endless_new_schemas_and_a_grammar_in_use_stays():
    vocabulary, limit = Vocabulary(BYTES.tokens, STOP), 6 << 20
    engine = engine_of(Flat(), vocabulary, Capacity(4096, 8192, grammar_cache_bytes=limit), encode=as_bytes)
    engine.add(constrained(-1, compiled("([ab]c){1000}"), 2000))
    events, sizes = [], []
    for number in range(400):
        schema = {"properties": {f"key {number}": {"maxLength": number}}, "required": [f"key {number}"]}
        engine.add(constrained(number, compiled(schema | {"type": "object"}, "json_schema"), 25, seed=number))
        report = engine.step()
        events += [event for event in report.events if event.id == -1]
        sizes.append(report.grammar_bytes)
    assert limit / 2 < max(sizes) <= limit
    assert reply(events + finish(engine)[-1]).count(b"c") == 1000
