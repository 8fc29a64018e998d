"""How the engine shares rows, places and slots among requests and keys. A step is the unit of time."""

import gc
import itertools
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from decode_service.config import Capacity
from decode_service.engine.messages import EngineRequest, Owner, SamplingParams
from decode_service.engine.scheduling.throttle import own_time
from decode_service.engine.structured.grammar import EngineGrammar
from tests.support.engines import Checksum, Flat, compiled, constrained, engine_of, finish, reply

IDS = itertools.count()


def ask(engine, choices, length=1, max_tokens=1, caller="", are_alike=False):
    """One API request. Returns the ids of its choices."""
    group, ids = next(IDS), list(itertools.islice(IDS, choices))
    for number in ids:
        prompt = Random(group if are_alike else number).choices(range(256), k=length)
        engine.add(EngineRequest(number, prompt, SamplingParams(max_tokens), group=group, caller=caller))
    return ids


def steps_until_done(engine, ids):
    waiting, steps = set(ids), 0
    while waiting:
        waiting -= {event.id for event in engine.step().events if event.finish}
        steps += 1
    return steps


def places(engine, by):
    return sorted(Counter(getattr(one.owner, by) for one in engine.scheduler.running).values())


@pytest.mark.parametrize("slots", [3_000, 20_000, 400_000])
@pytest.mark.parametrize("caller", ["", "another"])
def test_a_small_request_is_not_held_up_by_many_long_prompts(slots, caller):
    engine = engine_of(model := Flat(), capacity=Capacity(2_600, slots))
    ask(engine, 128, length=2_500)
    for _ in range(12):
        engine.step()
        assert steps_until_done(engine, ask(engine, 1, length=5, caller=caller)) == 1
    assert sum(model.passes) > 0.85 * 512 * len(model.passes)


def test_a_lone_request_fills_the_batch_and_newcomers_get_equal_shares():
    engine = engine_of(Flat(), capacity=Capacity(999, 99_999, max_num_seqs=12))
    for expected in ([12], [6, 6], [4, 4, 4]):
        ask(engine, 32, max_tokens=900, are_alike=True)
        engine.step()
        assert places(engine, "group") == expected
    assert steps_until_done(engine, ask(engine, 1)) == 1


def test_a_key_with_many_requests_gives_way_to_another_key():
    engine = engine_of(Flat(), capacity=Capacity(999, 99_999, max_num_seqs=8))
    for caller, expected in (("a", [8]), ("b", [4, 4])):
        for _ in range(50):
            ask(engine, 1, max_tokens=900, caller=caller)
        engine.step()
        assert places(engine, "caller") == expected
    assert steps_until_done(engine, ask(engine, 1, caller="c")) == 1


def test_a_long_prompt_goes_on_beside_endless_shorter_ones():
    engine = engine_of(Flat(), capacity=Capacity(9_000, 99_999, max_num_batched_tokens=100))
    (long,), done = ask(engine, 1, length=2_000), []
    for _ in range(45):
        ask(engine, 1, length=300)
        done += [event.id for event in engine.step().events]
    assert long in done


def test_a_request_that_needs_the_whole_pool_is_not_starved_by_small_ones():
    engine, done = engine_of(Flat(), capacity=Capacity(100, 100)), []
    ask(engine, 1, length=10, max_tokens=5)
    engine.step()
    (large,) = ask(engine, 1, length=95)
    for _ in range(80):
        ask(engine, 1, length=10, max_tokens=5)
        done += [event.id for event in engine.step().events if event.finish]
    assert large in done


def test_a_paused_request_holds_nothing_and_then_goes_on_as_it_would_have():
    requests = [EngineRequest(n, [1, 2], SamplingParams(20, seed=3), choice=n, group=7) for n in range(3)]
    engine, events = engine_of(Checksum()), []
    for request in requests:
        engine.add(request)
    for _ in range(5):
        events += engine.step().events
    engine.scheduler.pause(Owner("", 7), True)
    assert engine.is_idle and engine.step().pool_usage == 0
    engine.scheduler.pause(Owner("", 7), False)
    later, unpaused = finish(engine), finish(engine_of(Checksum()), *requests)
    assert all(reply([one for one in events if one.id == n] + later[n]) == reply(unpaused[n]) for n in range(3))


def test_a_collection_is_not_charged_to_the_work_that_it_interrupts(monkeypatch):
    clock, now = own_time(), [0.0]
    monkeypatch.setattr("time.thread_time", lambda: now[0])

    class Slow:
        def __del__(self):
            now[0] += 100

    start, garbage = clock(), Slow()
    garbage.cycle, garbage = garbage, None
    gc.collect()
    now[0] += 1
    assert (now[0], clock() - start) == (101, pytest.approx(1))


def test_a_failing_drafter_is_counted_and_logged_and_changes_no_reply(monkeypatch, caplog):
    """It guesses `z`, which the prompt has after any two letters, and which the model never writes."""
    prompt = [letter for first in b"abc" for second in b"abc" for letter in (first, second, ord("z"))]
    request = replace(constrained(0, compiled("[a-z]{40}"), 40), prompt=prompt)
    engine, events, errors, after = engine_of(Checksum(), free_rows=9_999), [], 0, EngineGrammar.after
    expected = reply(finish(engine_of(Checksum()), request)[0])
    monkeypatch.setattr(EngineGrammar, "after", lambda *own: 1 / 0 if ord("z") in own[2] else after(*own))
    engine.add(request)
    while not engine.is_idle:
        report = engine.step()
        events, errors = events + report.events, errors + report.counts.get("draft_errors", 0)
    assert reply(events) == expected
    assert errors >= 4 and caplog.text.count("drafting has failed") == errors.bit_length()
