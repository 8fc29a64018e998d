"""Recurrent state is never stale and never leaks, and a shared prefix is computed once."""

from collections import Counter, defaultdict
from dataclasses import replace
from random import Random

import pytest

from decode_service.batch import NO_STATE, RING, Scan
from decode_service.config import Capacity
from decode_service.engine.messages import EngineRequest, SamplingParams, TokenOrigin
from tests.support.engines import Always, Checksum, Flat, as_bytes, compiled, engine_of, finish, reply, tokens_of
from tests.support.seeds import seeds


class Recurrent:
    """Wraps a model. Its states are the very tokens that they have taken in, which must be each row's context.

    The scans of a pass run at the same time, so none may touch a state that another writes.
    """

    def __init__(self, model):
        self._model, self._stored, self._states, self._rings = model, {}, {}, defaultdict(dict)
        self.rows, self.replayed = [], 0

    def __call__(self, batch):
        self._stored |= zip(batch.slots.tolist(), batch.tokens.tolist(), strict=True)
        scans, written = [Scan(*fields) for fields in batch.scans.reshape(-1, len(Scan._fields)).tolist()], []
        assert [row for scan in scans for row in range(scan.first, scan.first + scan.rows)] == [
            *range(len(batch.tokens))
        ]
        for scan in scans:
            writes = self._run(batch, scan)
            assert not {other.source for other in scans if other is not scan} & {state for state, _ in writes}
            written += writes
        assert len(dict(written)) == len(written)
        self._states |= written
        self.rows.append(len(batch.tokens))
        return self._model(batch)

    def _run(self, batch, scan):
        ring, rows = self._rings[scan.ring], range(scan.first, scan.first + scan.rows)
        text = [] if scan.source == NO_STATE else list(self._states[scan.source])
        assert len(text) == scan.position
        text += [ring[(scan.position + at) % RING] for at in range(scan.replayed)] + batch.tokens[rows].tolist()
        context = batch.context[batch.starts[scan.first] :][: batch.positions[rows[-1]] + 1]
        assert text == [self._stored[slot] for slot in context.tolist()]
        final, self.replayed = scan.position + scan.final, self.replayed + scan.replayed
        ring |= {at % RING: text[at] for at in range(max(final, len(text) - scan.rows), len(text))}
        saves = [(batch.saves[row], text[: batch.positions[row] + 1]) for row in rows if batch.saves[row] != NO_STATE]
        return [(scan.target, text[:final]), *saves]


def recurrent_engine(model=None, saved=8, capacity=None, **options):
    model = Recurrent(model or Flat())
    return engine_of(model, capacity=replace(capacity or Capacity(4096, 8192), saved_states=saved), **options), model


def asking(*prompts, **options):
    return [EngineRequest(number, prompt, SamplingParams(1), **options) for number, prompt in enumerate(prompts)]


def cached(engine, *prompts, **options):
    return [events[0].cached_tokens for _, events in sorted(finish(engine, *asking(*prompts, **options)).items())]


def audit(engine, *, is_idle=False):
    leases = [*engine.scheduler.leases(), *(one.lease for one in engine.scheduler.waiting)]
    engine.scheduler.cache.audit(leases)
    engine.scheduler.states.audit([] if is_idle else leases)


def random_request(random, number, stems):
    prompt = random.choice(stems)[: random.choice([1, 9, 20, 21, 45])] + random.choices(
        b"abc", k=random.choice([0, 1, 6])
    )
    scores = random.random() < 0.2
    sampling = SamplingParams(
        random.randint(1, 45), temperature=random.choice([0, 1]), seed=number, top_logprobs=0 if scores else None
    )
    grammar = random.choice([None, compiled("(a|bcc|c{35})*"), compiled("ab(a|bcabc)+")])
    options = {"cache_salt": random.choice("xxxy"), "scored_from": random.choice([None, 1]) if scores else None}
    return EngineRequest(number, prompt, sampling, grammar, **options)


@pytest.mark.parametrize("seed", seeds(12))
def test_no_traffic_makes_a_state_stale_or_loses_one(seed):
    random, checksum, counts = Random(seed), Checksum(), Counter()
    stems = [random.choices(b"abc", k=45) for _ in range(2)]
    requests = [random_request(random, number, stems) for number in range(30)]

    def sometimes_short_of_memory(batch):
        if len(batch.tokens) > 20 and seed % 4 == 3 and random.random() < 0.05:
            raise MemoryError
        return checksum(batch)

    capacity = Capacity(100, (110, 250, 2_000)[seed % 3], random.choice([2, 6]), random.choice([8, 64]))
    options = {"encode": as_bytes, "free_rows": random.choice([20, 500]), "overlap": Always() if seed % 2 else None}
    engine, model = recurrent_engine(sometimes_short_of_memory, random.choice([1, 2, 20]), capacity, **options)
    waiting, events, dropped = requests[::-1], defaultdict(list), set()
    while waiting or not engine.is_idle:
        for _ in range(min(random.choice([0, 0, 0, 1, 5]), len(waiting))):
            engine.add(waiting.pop())
        if engine.scheduler.running and random.random() < 0.05:
            victim = random.choice(engine.scheduler.running)
            if random.random() < 0.7:
                engine.scheduler.preempt(victim)
            else:
                engine.remove(victim.request.id)
                dropped.add(victim.request.id)
        report = engine.step()
        counts.update(report.counts)
        for event in report.events:
            events[event.id].append(event)
        audit(engine)
    audit(engine, is_idle=True)
    expected = finish(engine_of(Checksum(), encode=as_bytes), *requests)
    assert all(reply(events[number]) == reply(own) for number, own in expected.items() if number not in dropped)
    drafted = sum(token.origin == TokenOrigin.DRAFTED for own in events.values() for token in tokens_of(own))
    assert model.replayed and counts["guesses"] > drafted > 0


@pytest.mark.parametrize("rows", [64, 512])
def test_requests_that_arrive_together_compute_their_prefix_once(rows):
    engine, model = recurrent_engine(capacity=Capacity(400, 8192, 64, rows))
    prefix = Random(0).choices(range(100), k=300)
    assert sum(cached(engine, *([*prefix, 100 + number, 1, 2] for number in range(100)))) == 99 * 300
    assert sum(model.rows) == 300 + 100 * 3


def test_a_prefix_is_reused_to_the_token_where_prompts_were_seen_to_part():
    engine, _ = recurrent_engine()
    prefix = [*range(77)]
    assert [cached(engine, [*prefix, last, 5]) for last in (1, 2, 3, 2)] == [[0], [0], [77], [78]]
    assert cached(engine, [*prefix, 4], cache_salt="another") == [0]


def test_the_choices_of_one_prompt_share_all_but_its_last_token():
    assert cached(recurrent_engine()[0], *[[*range(50)]] * 4) == [0, 49, 49, 49]


def test_a_conversation_goes_on_from_the_end_of_its_last_reply():
    engine, _ = recurrent_engine()
    answer = tokens_of(finish(engine, EngineRequest(0, [*range(20)], SamplingParams(30)))[0])
    assert cached(engine, [*range(20), *(token.id for token in answer), 7, 7]) == [48]


def test_states_that_are_never_read_do_not_push_out_one_that_is():
    engine, _ = recurrent_engine(saved=4)
    prefix = [*range(40)]
    for prompt in ([*prefix, 1, 1], [*prefix, 2, 2], *([50 + number] * 9 for number in range(20))):
        cached(engine, prompt)
    assert cached(engine, [*prefix, 3]) == [40]


def test_a_state_goes_with_its_slot():
    engine, _ = recurrent_engine(capacity=Capacity(60, 60))
    assert [cached(engine, [token] * 50) for token in (1, 1, 2, 1)] == [[0], [49], [0], [0]]
    audit(engine, is_idle=True)


@pytest.mark.parametrize("overlap", [None, Always()])
def test_the_longest_draft_fits_in_the_ring(overlap):
    engine, model = recurrent_engine(free_rows=1e4, overlap=overlap)
    assert reply(finish(engine, EngineRequest(0, [1], SamplingParams(600, logit_bias={97: 100})))[0]) == b"a" * 600
    assert max(model.rows) >= RING - 2
