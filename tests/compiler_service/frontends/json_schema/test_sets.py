"""Arrays of unique objects or arrays hold many items, never one twice, and never lead to a dead end."""

import json
from itertools import permutations, product
from random import Random

import pytest
from pydantic import BaseModel, TypeAdapter

from benchmarks.judge import Judge
from compiler_service import GrammarError, compile_grammar
from compiler_service.compile.compiler import compile_source
from compiler_service.rules.speller import Speller
from guiderail_shared.grammar.source import CompileOptions
from shared import Matcher, Snapshot, Vocabulary
from tests.support.matching import BYTES, accepts, allowed, assert_language, one_by_one, takes, vocabulary_of, walk
from tests.support.seeds import seeds

BIT = {"type": "integer", "minimum": 0, "maximum": 1}


class Line(BaseModel, frozen=True):
    sku: str
    price: float = 0


def set_of(items, **keywords):
    return {"type": "array", "uniqueItems": True, "items": items, **keywords}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def compact(value):
    return json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        ('{"sku": "a"}', '{ "sku":"a"\n}', '{"sku": "ab"}'),
        ('{"sku": "a", "price": 1}', '{"price": 1, "sku": "a"}', '{"price": 1, "sku": "A"}'),
        ('{"sku": "a", "price": 1}', '{"sku": "a", "price": 1.0}', '{"sku": "a", "price": 1.01}'),
        ('{"sku": "a", "price": 100}', '{"sku": "a", "price": 1e2}', '{"sku": "a"}'),
        ('{"sku": "a", "price": 0}', '{"sku": "a", "price": -0.0}', '{"sku": "a", "price": 0, "more": 0}'),
        ('{"sku": "a", "price": 0.1}', '{"sku": "a", "price": 0.10000000000000000001}', '{"sku": "", "price": 0.1}'),
        ('{"sku": "é/"}', r'{"sku": "\u00E9\/"}', r'{"sku": "\u00e8/"}'),
        ('{"sku": "🍋"}', r'{"sku": "\ud83c\udf4b"}', r'{"sku": "\ud83c\udf4c"}'),
        (r'{"sku": "}\"]"}', r'{"sku": "\u007d\u0022]"}', r'{"sku": "}\"],"}'),
        ('{"sku": "", "x": [1, {"y": []}]}', '{"x": [1.0, {"y": [ ]}], "sku": ""}', '{"sku": "", "x": [1, {"y": {}}]}'),
        ('{"sku": "", "x": 1}', '{"sku": "", "x": 10e-1}', '{"sku": "", "x": true}'),
        ('{"sku": "", "x": [1, 2]}', '{"sku": "", "x": [1,2]}', '{"sku": "", "x": [2, 1]}'),
        (
            '{"sku": "", "x": 9007199254740993}',
            '{"x": 9007199254740993, "sku": ""}',
            '{"sku": "", "x": 9007199254740992}',
        ),
    ],
)
def test_items_are_compared_as_values(first, same, other):
    snapshot = Snapshot.from_bytes(compile_grammar(TypeAdapter(set[Line]).json_schema(), key_order="any").to_bytes())
    assert not snapshot.warnings
    assert accepts(snapshot, f"[{first}, {other}]") and accepts(snapshot, f"[{other},\n {same}]")
    assert not accepts(snapshot, f"[{first}, {same}]") and not accepts(snapshot, f"[{same}, {other}, {first}]")


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (
            set_of({"type": "array", "items": BIT, "minItems": 2, "maxItems": 2}),
            [*map(list, product((0, 1), repeat=2))],
        ),
        (
            set_of(record(a={"enum": ["x", "xy", "z"]}, b={"const": 0}), minItems=2),
            [{"a": a, "b": 0} for a in ("x", "xy", "z")],
        ),
        (set_of(record(a={"type": "string", "pattern": "^[p-r]$"})), [{"a": a} for a in "pqr"]),
        (set_of({"anyOf": [BIT, record(n=BIT)]}, minItems=4), [0, 1, {"n": 0}, {"n": 1}]),
        (set_of(set_of({"enum": [{}, []]}), maxItems=3), [[], [{}], [[]], [{}, []], [[], {}]]),
    ],
    ids=range(5),
)
def test_masks_are_exact_while_few_values_are_used_up(schema, values):
    sizes = range(schema.get("minItems", 0), schema.get("maxItems", len(values)) + 1)
    texts = [compact(items) for size in sizes for items in permutations(values, size)]
    snapshot = compile_source(schema, "json_schema", CompileOptions(whitespace="compact", is_served=True), {})
    assert_language(snapshot, texts, vocabulary_of(texts))


def test_only_the_branch_that_asks_for_it_is_unique():
    schema = {"anyOf": [set_of({"type": "object"}), {"type": "array", "items": {"type": "object"}, "maxItems": 2}]}
    texts = ["[{}, {}]", '[{}, {"a": 1}, {"a": 2}]', '[{}, {}, {"a": 1}]', '[{}, {"a": 1}, {}]']
    assert [text for text in texts if accepts(compile_grammar(schema), text)] == texts[:2]


def test_a_set_that_cannot_be_filled_is_left_out():
    too_few = set_of(record(on={"type": "boolean"}), minItems=3)
    with pytest.raises(GrammarError, match="unsatisfiable"):
        compile_grammar(too_few)
    matcher = Matcher(compile_grammar({"anyOf": [too_few, {"type": "null"}]}), BYTES)
    assert allowed(matcher) == {ord("n")}


SCHEMAS = [
    set_of(record(a={"type": "boolean"}, b={"type": "string", "maxLength": 1}), minItems=3),
    set_of({"type": "object", "properties": {"a": BIT, "b": BIT}, "additionalProperties": False}, minItems=5),
    set_of(
        {"type": "array", "prefixItems": [BIT, {"type": "number", "minimum": 0, "maximum": 1}], "items": False},
        minItems=4,
    ),
    set_of(record(a=set_of(record(b=BIT), minItems=1)), minItems=2),
    set_of({"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
@pytest.mark.parametrize("seed", seeds(1))
def test_every_prefix_of_a_walk_has_a_valid_closing(seed, schema):
    random, judge = Random(seed), Judge(schema)
    snapshot = compile_grammar(schema, whitespace=random.choice(["spaced", "flexible"]), key_order="any")
    speller = Speller(snapshot)

    def check(matcher, text, tokens):
        closing = bytes(speller.closing(speller.after(speller.start, text)))
        assert not judge.fault((text + closing).decode()), text

    walk(snapshot, BYTES, random, check, limit=100)


VALUES = [
    BIT,
    {"type": "boolean"},
    {"type": "integer", "minimum": 10**9},
    {"type": "number"},
    {"type": "number", "minimum": 0, "maximum": 0},
    {"type": "integer", "multipleOf": 65536, "minimum": 0, "maximum": 10**5},
    {"type": "string", "maxLength": 2},
    {"type": "string", "pattern": "^[aé]$"},
    {"type": "string", "format": "date"},
    {"enum": ["a", "ab", None, [0]]},
]


def random_item(random, depth=1):
    a, b = (random_item(random, 0) if depth and random.random() < 0.3 else random.choice(VALUES) for _ in range(2))
    pair = {"type": "array", "prefixItems": [a, b], "items": False, "minItems": random.randrange(3)}
    return random.choice(
        [record(a=a), record(a=a, b=b), record(a=a, b=b) | {"required": []}, pair, set_of(a, maxItems=2)]
    )


@pytest.mark.parametrize("seed", seeds(12))
def test_a_model_that_copies_its_first_item_meets_no_dead_end_and_repeats_nothing(seed):
    random = Random(seed)
    schema, whitespace = set_of(random_item(random)), random.choice(["compact", "spaced", "flexible"])
    snapshot = compile_grammar(schema, whitespace=whitespace, key_order=random.choice(["declared", "any"]))
    speller, one = Speller(snapshot), compile_grammar(schema["items"], whitespace=whitespace)
    item = (walk(one, BYTES, random, limit=2_000) + (", " if whitespace == "spaced" else ",")).encode()
    vocabulary = vocabulary_of([f"[{item.decode() * 2}"], [*map(chr, range(0x20, 0x7F)), "é"])
    vocabulary = Vocabulary([*vocabulary.tokens, *(bytes([byte]) for byte in range(0x80, 0x100))], [0])
    matcher, text = Matcher(snapshot, vocabulary), b"["
    matcher.accept(vocabulary.tokens.index(b"["))
    for _ in range(4):
        wanted = item
        while wanted:
            tokens = allowed(matcher)
            assert tokens == one_by_one(matcher, vocabulary) if random.random() < 0.1 else tokens, text
            if not (copies := [token for token in tokens - {0} if wanted.startswith(vocabulary.tokens[token])]):
                break
            matcher.accept(token := random.choice(copies))
            text, wanted = text + vocabulary.tokens[token], wanted[len(vocabulary.tokens[token]) :]
        closing = bytes(speller.closing(speller.after(speller.start, text)))
        assert not Judge(schema).fault((text + closing).decode()), text
        onward = closing[:-1] + item[-1 - (whitespace == "spaced") :] if wanted else b""
        if not takes(matcher, *(tokens := [vocabulary.tokens.index(bytes([byte])) for byte in onward])):
            return  # Its few values are used up.
        for token in tokens:
            matcher.accept(token)
        text += onward


def test_a_real_vocabulary_cannot_finish_a_repeat(tokenizer, vocabulary, awkward):
    schema = set_of(record(name={"type": "string", "maxLength": 8}, ok={"const": True}))
    snapshot = compile_grammar(schema)
    text = '[{"name": "Ann\\nLee", "ok": true},\n {"name": "Ann\\nLee'
    matcher = Matcher(snapshot, vocabulary)
    for token in tokenizer.encode(text, add_special_tokens=False):
        matcher.accept(token)
    texts = {vocabulary.tokens[token] for token in allowed(matcher)}
    assert b"s" in texts and not any(text.startswith(b'"') for text in texts)
    matcher = Matcher(snapshot, awkward)
    for at, byte in enumerate(text.encode()):
        if at > 26:
            assert allowed(matcher) == one_by_one(matcher, awkward), text[:at]
        matcher.accept(1 + byte)
