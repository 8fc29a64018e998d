import itertools
from decimal import Decimal
from functools import reduce
from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar
from tests.support.matching import BYTES, accepts, walk
from tests.support.schemas import is_valid, random_schema, random_value

DRAFT4, DRAFT7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"minLength": 2, "maxLength": 2},
            [r'"\"\n"', r'"a\ud83c\uDF4B"', '"北🍋"', r'"\/\u0041"'],
            [r'"\ud83c\udf4b"', '"a\t"', r'"a\x"', r'"a\ud83c"'],
        ),
        ({"pattern": "^[^x]+$"}, [r'"a\"b"', r'"\u0079"'], ['"a"b"', r'"\u0078"']),
        ({"enum": ["Køge", 'a"\t', "\ud800", 1.0]}, ['"Køge"', r'"a\"\t"', r'"\ud800"', "1.0"], [r'"K\u00f8ge"']),
        ({"type": "integer", "enum": [1.0, True, 1.5]}, ["1"], ["1.0", "true", "1.5"]),
        ({"const": {"a": [1, {}], "b": []}}, ['{"a": [1, {}], "b": []}', '{ "a":[ 1,{ } ],"b":[ ] }'], ['{"a": [1]}']),
        (
            {"properties": {"a": {"type": "null"}}},
            ['{"a": null, "b": 1}', r'{"\n": 1}'],
            [r'{"\u0061": 1}', '{"b": 1, "b": 1}', '{"b": 1, "a": 1}'],
        ),
        ({"properties": {"a": False, "b": {}}}, ['{"b": 1}'], ['{"a": 1}']),
        (TREE, ['{"kids": [' * 300 + "]}" * 300], ['{"kids": [{}]}']),
        (
            {
                "$defs": {"a/b": {"$anchor": "x", "type": "null"}},
                "items": {"$ref": "#x"},
                "prefixItems": [{"$ref": "#/$defs/a~1b"}],
            },
            ["[null, null]"],
            ["[1]", "[null, 1]"],
        ),
        (
            {"$schema": DRAFT7, "$ref": "#/definitions/a", "type": "null", "definitions": {"a": {"const": 1}}},
            ["1"],
            ["null"],
        ),
        (
            {
                "$schema": DRAFT4,
                "minimum": 1,
                "exclusiveMinimum": True,
                "items": [{"type": "null"}],
                "additionalItems": False,
            },
            ["2", "[null]"],
            ["1", "[null, 1]"],
        ),
        (
            {"type": "integer", "format": "int32", "uniqueItems": True, "title": "x", "x-mine": {"not": {}}, "if": {}},
            ["1"],
            ["1.0", "1e1", "01"],
        ),
        ({"type": "number"}, ["-0.5E+10", "9" * 20, "0." + "1" * 20], ["9" * 21, "1e100", "1.", ".5", "+1"]),
        ({"exclusiveMaximum": 1}, ["0.9999999999999999"], ["0.99999999999999999"]),
        ({"exclusiveMinimum": 0}, ["1e-07", "0.01"], ["0", "0.0e5", "-0"]),
        ({"type": "integer", "minimum": 10**30}, ["1" + "0" * 30], ["9" * 30]),
        ({"type": "integer", "minimum": 10**50, "multipleOf": 3}, ["3" + "0" * 50], ["1" + "0" * 50]),
        ({"$schema": DRAFT4, "enum": [[1.0], [2]], "items": {"type": "integer"}}, ["[2]"], ["[1.0]"]),
        ({"enum": ["a\ud800", "b"], "not": {"pattern": "a"}}, ['"b"'], [r'"a\ud800"']),
        ({"not": {"pattern": r"\B"}}, ['"a"'], ['""', '"ab"']),
        ({"type": "array"}, ["[" + " " * 32 + "]"], ["[" + " " * 33 + "]", " []"]),
        (
            {"type": "array", "minItems": 300, "maxItems": 301},
            [str([1] * 300), str([1] * 301)],
            [str([1] * 299), str([1] * 302)],
        ),
    ],
)
def test_language(schema, good, bad):
    snapshot = compile_grammar(schema)
    assert [text for text in good if not accepts(snapshot, text)] == []
    assert [text for text in bad if accepts(snapshot, text)] == []


def test_numbers_compare_as_exact_decimals():
    bounds = [-100, -9.95, -0.75, 0, 0.05, 1, 2.5, 10, 99.9]
    texts = [
        f"{sign}{whole}{part}"
        for sign in ("", "-")
        for whole in (0, 1, 2, 9, 10, 99, 100, 101)
        for part in ("", ".0", ".04", ".05", ".050", ".5", ".51", ".75", ".9", ".95")
    ]
    for (low, high), exclusive in itertools.product(itertools.combinations(bounds, 2), (False, True)):
        schema = {"exclusiveMinimum": low, "exclusiveMaximum": high} if exclusive else {"minimum": low, "maximum": high}
        snapshot = compile_grammar(schema)
        for text in texts:
            if Decimal(text) or low < 0 or text[0] != "-":  # Minus zero is written only where negatives can be.
                assert accepts(snapshot, text) == is_valid(schema, text), (schema, text)


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({}, ['{"b": 1, "a": 2}', '{"b":1,"a":2}', '{"b": 1, "a": 2, "c": 3}']),
        ({"whitespace": "spaced", "extra_keys": "auto"}, ['{"b": 1, "a": 2}']),
        ({"whitespace": "compact"}, ['{"b":1,"a":2}']),
        (
            {"whitespace": "spaced", "key_order": "any", "extra_keys": "declared"},
            ['{"b": 1, "a": 2}', '{"a": 2, "b": 1}'],
        ),
    ],
)
def test_options_choose_among_the_valid_texts(options, texts):
    snapshot = compile_grammar({"required": ["a"], "allOf": [{"properties": {"b": {}}}]}, **options)
    candidates = ['{"b": 1, "a": 2}', '{"b":1,"a":2}', '{"a": 2, "b": 1}', '{"b": 1, "a": 2, "c": 3}']
    assert [text for text in candidates if accepts(snapshot, text)] == texts


@pytest.mark.parametrize("schema", [{"type": "object"}, {"properties": {"a": {}}, "additionalProperties": True}])
def test_auto_leaves_extra_keys_to_an_object_that_lists_none_or_asks_for_them(schema):
    assert accepts(compile_grammar(schema, extra_keys="auto"), '{"c": 3}')
    assert not accepts(compile_grammar(schema, extra_keys="declared"), '{"c": 3}')


def test_an_object_that_needs_extra_keys_is_refused_by_the_name_of_the_option():
    with pytest.raises(GrammarError, match="extra_keys is 'declared'"):
        compile_grammar({"type": "object", "minProperties": 1}, extra_keys="declared")


def test_a_keyword_of_a_later_draft_is_ignored_with_a_warning():
    snapshot = compile_grammar({"$schema": DRAFT4, "const": 1})
    assert accepts(snapshot, "2")
    assert snapshot.warnings == ("'const' is not a keyword of draft-04, and is ignored (at #/const)",)


def test_a_dynamic_reference_resolves_in_the_outermost_scope():
    items = {"$id": "list", "items": {"$dynamicRef": "#item"}, "$defs": {"item": {"$dynamicAnchor": "item"}}}
    definitions = {"list": items, "item": {"$dynamicAnchor": "item", "type": "null"}}
    snapshot = compile_grammar({"$id": "https://schemas.invalid/root", "$ref": "list", "$defs": definitions})
    assert (accepts(snapshot, "[null]"), accepts(snapshot, "[1]")) == (True, False)


def test_overlapping_recursive_branches_do_not_multiply():
    branch = {"type": "array", "items": {"$ref": "#"}}
    assert accepts(compile_grammar({"anyOf": [branch, {**branch, "maxItems": 5}]}), "[" * 200 + "]" * 200)


def test_an_impossible_optional_property_leaves_no_dead_end():
    schema = {
        "type": "object",
        "properties": {"a": {"type": "null"}, "b": {"type": "array", "minItems": 1, "items": False}},
    }
    for key_order in ("declared", "any"):
        snapshot = compile_grammar(schema, whitespace="compact", key_order=key_order, extra_keys="declared")
        assert {walk(snapshot, BYTES, Random(seed)) for seed in range(20)} == {"{}", '{"a":null}'}


@pytest.mark.parametrize(
    "keywords",
    [
        {"oneOf": {}}, {"not": 1}, {"if": [], "then": {}}, {"$dynamicRef": "#a"}, {"multipleOf": 0}, {"format": 1},
        {"uniqueItems": 1}, {"contains": None}, {"unevaluatedItems": 0}, {"patternProperties": []}, {"allOf": []},
        {"propertyNames": "a"}, {"minProperties": -1}, {"maxProperties": "1"}, {"dependencies": ["a"]},
        {"dependentRequired": {"a": "b"}}, {"dependentSchemas": 1}, {"unevaluatedProperties": []},
        {"minContains": 0.5, "contains": {}}, {"exclusiveMinimum": "1"}, {"pattern": r"(a)\1"},
        {"type": "text"}, {"type": [[]]}, {"items": 17}, {"required": "a"}, {"required": [1]}, {"properties": []},
        {"minLength": -1}, {"maxItems": 1.5}, {"minimum": "1"}, {"maximum": True}, {"enum": 1}, {"anyOf": []},
        {"pattern": "(a"}, {"pattern": 1}, {"$ref": "#/nowhere"}, {"$ref": "https://schemas.invalid/a"}, {"$ref": 1},
    ],
)  # fmt: skip
def test_what_is_broken_or_not_enforced_is_refused_with_its_pointer(keywords):
    with pytest.raises(GrammarError) as caught:
        compile_grammar({"$defs": {"x/y": keywords}, "items": {"$ref": "#/$defs/x~1y"}})
    assert caught.value.pointer == f"/$defs/x~1y/{next(iter(keywords))}"
    assert caught.value.pointer in str(caught.value)


@pytest.mark.parametrize(
    "inner",
    [
        False, {"enum": []}, {"type": "string", "const": 1}, {"type": "integer", "minimum": 1.2, "maximum": 1.8},
        {"type": "string", "pattern": "^(ab)*$", "minLength": 3, "maxLength": 3}, {"$ref": "#"},
        {"type": "array", "minItems": 3, "maxItems": 2}, {"type": "string", "minLength": 3, "maxLength": 2},
    ],
)  # fmt: skip
@pytest.mark.parametrize("key_order", ["declared", "any"])
def test_an_unsatisfiable_schema_is_refused_at_its_cause(inner, key_order):
    with pytest.raises(GrammarError, match="unsatisfiable") as caught:
        compile_grammar({"type": "object", "properties": {"a": inner}, "required": ["a"]}, key_order=key_order)
    assert caught.value.pointer == "/properties/a"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ([], "object or a boolean"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": {1, 2}}, "not JSON"),
        ({"$ref": "#"}, "refers to itself"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "before 4"),
        (reduce(lambda inner, _: {"items": inner}, range(5000), {}), "limit"),
    ],
)
def test_a_hopeless_schema_is_refused_by_name(schema, message):
    with pytest.raises(GrammarError, match=message):
        compile_grammar(schema)


def test_any_mangling_of_a_schema_compiles_or_is_a_grammar_error():
    random, outcomes = Random(0), set()
    names = ["$id", "id", "$ref", "$anchor", "$schema", "$defs", "definitions", "type", "items", "properties", "format"]
    for _ in range(300):
        schema = {
            "items": random_schema(random, 2, inside=True),
            "properties": {"a": {"$ref": "#x"}} if random.random() < 0.2 else {},
        }
        for target in (schema, schema["items"]):
            if isinstance(target, dict):
                target[random.choice(names)] = random.choice([random_value(random), "http://[", "#/items/0", DRAFT4])
        try:
            compile_grammar(schema)
            outcomes.add("compiled")
        except GrammarError:
            outcomes.add("refused")
    assert outcomes == {"compiled", "refused"}


@pytest.mark.parametrize("arguments", [{"kind": "avro"}, {"whitespace": "wide"}, {"kind": "regex"}])
def test_wrong_arguments_are_grammar_errors(arguments):
    with pytest.raises(GrammarError):
        compile_grammar({}, **arguments)
