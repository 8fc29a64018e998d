"""A constrained reply validates, whatever the model wants and however small its budget."""

import json
import re
from random import Random

import lark
import pytest

from compiler_service import GrammarError
from decode_service.engine.messages import EngineRequest, ReplyPart, RequestFailure, SamplingParams
from decode_service.frontend.output.json_fields import closed_fields
from guiderail_shared.grammar.snapshot import Preface
from guiderail_shared.parser import earley
from shared import Vocabulary
from tests.support.engines import Flat, as_bytes, compiled, constrained, engine_of, finish, reply, tokens_of
from tests.support.matching import BYTES
from tests.support.schemas import is_valid, random_schema

SUMS = """
start: start "+" atom | atom
atom: /[0-9]+/ | "(" start ")" | /[a-z]+/ "(" start ")"
"""


def shortest(grammar):
    return len(Preface.read(grammar.data).shortest)


def replies(grammar, budgets, vocabulary=BYTES, encode=as_bytes, **sampling):
    engine = engine_of(Flat(vocabulary), vocabulary, encode=encode, free_rows=100)
    requests = (constrained(n, grammar, budget, vocabulary, seed=n, **sampling) for n, budget in enumerate(budgets))
    for number, events in finish(engine, *requests).items():
        assert len(tokens_of(events)) <= budgets[number]
        assert events[-1].is_closed == (events[-1].finish == "length")
        yield reply(events, vocabulary).decode()


@pytest.mark.parametrize(
    ("favourite", "schema"), [("\n", {"type": "array", "items": False}), ("7", {"type": "number"})]
)
def test_whitespace_and_digits_run_out_before_the_budget(favourite, schema):
    grammar, bias = compiled(schema, "json_schema", whitespace="flexible"), {ord(favourite): 100, 256: 50}
    events = finish(engine_of(Flat()), constrained(0, grammar, 60, logit_bias=bias))[0]
    assert events[-1].finish == "stop"
    assert is_valid(schema, reply(events).decode())


def test_a_model_that_never_ends_a_string_is_closed_at_every_budget(vocabulary, tokenizer):
    notes = {"type": "array", "items": {"type": "string"}, "minItems": 2}
    schema = {"type": "object", "properties": {"notes": notes, "ok": {"type": "boolean"}}, "required": ["notes", "ok"]}
    grammar, word = compiled(schema, "json_schema", vocabulary), tokenizer.encode(" more")[0]
    assert shortest(grammar) <= len(tokenizer.encode('{"notes": ["", ""], "ok": true}'))
    texts = list(replies(grammar, range(shortest(grammar), 61), vocabulary, tokenizer.encode, logit_bias={word: 100}))
    assert all(is_valid(schema, text) for text in texts)
    assert texts[-1].count(" more") >= 58 - shortest(grammar)


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        ("choice", ["N/A", "positive"], "positive"),
        ("regex", "[\\w ]{100,200}", "a valid sentence " * 6),
        ("json_schema", {"type": "string", "minLength": 500}, json.dumps("a valid sentence " * 30)),
    ],
)
def test_the_shortest_reply_is_counted_in_tokens(kind, source, text, vocabulary, tokenizer):
    assert shortest(compiled(source, kind, vocabulary)) <= len(tokenizer.encode(text))


@pytest.mark.parametrize("seed", range(6))
def test_random_schemas_validate_under_tight_budgets(seed, awkward):
    random, done = Random(seed), 0
    while done < 25:
        schema = random_schema(random)
        options = {"whitespace": random.choice(["flexible", "spaced"]), "key_order": random.choice(["declared", "any"])}
        try:
            grammar = compiled(schema, "json_schema", awkward, extra_keys="allow", **options)
        except GrammarError:
            continue
        budgets, done = [shortest(grammar) + extra for extra in (0, 1, 2, 4, 7, 12, 20)], done + 1
        for text in replies(grammar, budgets, awkward, lambda text: [byte + 1 for byte in text.encode()]):
            assert is_valid(schema, text), (schema, text)


@pytest.mark.parametrize(
    ("schema", "tokens"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 40}, 160),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True, "minItems": 80}, 420),
        ({"type": "array", "items": {"enum": [1, 22, 333]}, "uniqueItems": True, "minItems": 3}, 12),
        ({"type": "object", "minProperties": 30}, 240),
        ({"type": "array", "minItems": 1000}, 3000),
        ({"type": "string", "minLength": 300, "pattern": "é$"}, 602),
        ({"anyOf": [{"const": "x" * 50}, {"type": "array", "prefixItems": [{}, {"$ref": "#"}], "minItems": 2}]}, 52),
    ],
)
def test_closings_stay_short_where_counts_and_seen_sets_bear_on_them(schema, tokens):
    grammar = compiled(schema, "json_schema")
    assert shortest(grammar) <= tokens
    assert all(is_valid(schema, text) for text in replies(grammar, [tokens, tokens + 5, tokens + 30]))


@pytest.mark.parametrize(
    ("kind", "source", "judge"),
    [
        ("regex", "([猫狗]+, )+and [a-f]{3}", re.compile("([猫狗]+, )+and [a-f]{3}").fullmatch),
        ("choice", ["no", "yes, and at some length"], ["no", "yes, and at some length"].__contains__),
        ("lark", SUMS, lark.Lark(SUMS).parse),
        (
            "gbnf",
            'root ::= "<" [a-z]{2,} root ">" | [0-9]{3}',
            lark.Lark('start: /<[a-z]{2,}/ start ">" | /\\d{3}/').parse,
        ),
    ],
)
def test_every_kind_of_grammar_is_closed(kind, source, judge):
    grammar = compiled(source, kind)
    assert all(map(judge, replies(grammar, range(shortest(grammar), 50), logit_bias=dict.fromkeys(b"(<y", 3))))


def test_a_closing_may_hold_special_tokens():
    vocabulary = Vocabulary([*BYTES.tokens, b""], [256], {"</think>": 257})
    grammar = compiled('root ::= [a-z]* </think> "!"', "gbnf", vocabulary)
    events = finish(engine_of(Flat(vocabulary), vocabulary), constrained(0, grammar, 4, logit_bias={97: 100}))[0]
    assert [token.id for token in tokens_of(events)] == [97, 97, 257, ord("!")]


def test_past_the_work_limit_a_reply_is_closed_or_if_it_may_be_cut_fails(monkeypatch):
    grammar, bias = compiled('start: s "."\ns: s s | "a"', "lark"), {97: 100}
    monkeypatch.setattr(earley, "MAX_POSITIONS", 100)
    requests = (constrained(n, grammar, 900, closes=not n, logit_bias=bias) for n in range(2))
    events = finish(engine_of(Flat()), *requests)
    assert re.fullmatch(rb"a{5,99}\.", reply(events[0]))
    assert (tokens_of(events[0])[-1].part, type(events[1][-1])) == (ReplyPart.CLOSING, RequestFailure)


def test_a_long_closing_is_found_a_little_at_a_time_while_others_go_on():
    engine = engine_of(Flat())
    engine.add(constrained(0, compiled({"type": "array", "minItems": 1000}, "json_schema"), 3100))
    engine.add(EngineRequest(1, [1], SamplingParams(5)))
    assert [event.id for _ in range(5) for event in engine.step().events] == [1] * 5
    assert len(json.loads(reply(finish(engine)[0]))) >= 1000


def test_a_search_that_goes_on_too_long_gives_way_to_the_closing_in_hand(monkeypatch):
    monkeypatch.setattr("decode_service.engine.structured.reply.MOST_POSTPONEMENTS", 9)
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 100}
    events = finish(engine_of(model := Flat()), constrained(0, compiled(schema, "json_schema"), 3000))[0]
    sampled = sum(token.origin == "sampled" for token in tokens_of(events))
    assert (events[-1].is_closed, len(model.passes) - sampled) == (True, 10)
    assert is_valid(schema, reply(events).decode())


@pytest.mark.parametrize(
    ("text", "pointers"),
    [
        ('{"a": "x\\"|", "b": [{"c~": 1}]}', ["/a", "/b", "/b/0", "/b/0/c~0"]),
        ('{"a": "[", "b": 12|}', ["/b"]),
        ('{"a": {}, "b": true|}', []),
        ('[[], ["", |0]]', ["", "/1", "/1/1"]),
        ('{"": 1, "ke|y": null}', ["/key"]),
        ("12|", [""]),
    ],
)
def test_the_values_that_closing_touched_are_named(text, pointers):
    assert closed_fields(text.replace("|", "").encode(), text.index("|")) == pointers
