"""Drafts learn what the model writes in each grammar state."""

import json
import tracemalloc

from decode_service.engine.speculation.habits import Guess, Habits, Odds
from tests.support.engines import engine_of, finish, reply, tokens_of
from tests.support.scripts import PIECES, Scripted, asking, encode

SCHEMA = {"type": "object", "properties": {name: {"enum": ["Lima", "Main", 25]} for name in ("a", "b", "c", "d")}}
SCRIPTS = [json.dumps({"d": "Main", "a": 25, "c": last}, indent=2) for last in ("Lima", "Main")]


def run(engine, model, schema=SCHEMA, script=0, **options):
    """The passes that one reply takes, and where its tokens came from."""
    before = model.passes
    events = finish(engine, asking(0, schema, script=script, **options))[0]
    assert reply(events, PIECES).decode() == SCRIPTS[script]
    return model.passes - before, [token.origin for token in tokens_of(events)]


def test_the_layout_the_order_of_keys_and_the_usual_values_are_learned_and_still_verified():
    engine = engine_of(model := Scripted(*SCRIPTS), PIECES, encode=encode, free_rows=20)
    passes = [run(engine, model)[0] for _ in range(10)]
    assert passes[0] > 12 and passes[-1] == 1
    assert run(engine, model, script=1)[0] <= 4
    assert run(engine, model, SCHEMA | {"title": "Another grammar with the same keys"})[0] < passes[0] / 2


def test_what_one_salt_has_taught_shows_in_no_other():
    def strangers_runs(lessons):
        engine = engine_of(model := Scripted(*SCRIPTS), PIECES, encode=encode, free_rows=20)
        for _ in range(lessons):
            run(engine, model, salt="teacher")
        return [run(engine, model, salt="stranger") for _ in range(3)]

    assert strangers_runs(10) == strangers_runs(0)


def test_the_tables_stay_within_their_bytes_and_keep_what_is_in_use():
    habits, odds, usual = Habits(1 << 18), Odds(1 << 18), Guess(300, 1, 2)
    tracemalloc.start()
    for number in range(10_000):
        habits.learn((hash((number,)), 1), number if number % 50 == 1 else 300)
        odds.learn((Guess(7, hash((number, 1)), hash((number, 2))), usual), 300)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 18
    assert [guess.token for guess in habits.guesses((1,), 0)] == [300] and odds.of(usual) > 0.99
