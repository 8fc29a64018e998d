"""Drafts learn what the model writes in each grammar state."""

import json

import numpy as np

from decode_service.engine.arrays import mix, record_type
from decode_service.engine.speculation import habits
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


def test_full_tables_keep_what_is_in_use():
    tokens, trials = (habits.table_of(entry, 1 << 16) for entry in (habits.Habit, habits.Trials))
    usual, rare = np.array([(300, mix(1, 1), mix(1, 2)), (7, 0, 0)], record_type(habits.Guess))
    kept = 0
    for number in range(20_000):
        rare["kind"], rare["context"] = mix(2, number), mix(3, number)
        for situation, guess in ((mix(4, number), rare), (mix(1, 3), usual)):
            habits.learn_habit(tokens, situation, number if number % 50 == 1 else 300)
            habits.learn_odds(trials, guess, 300)
        kept += habits.entry_of(tokens, mix(1, 3))["token"] == 300 and habits.odds_of(trials, usual) > 0.9
    assert tokens.nbytes == trials.nbytes == 1 << 16 and trials["key"].all() and kept > 19_900
