"""Keys and unique items are told apart by their values, however they are spelled."""

import json
from itertools import permutations

import pytest

from compiler_service import GrammarError, compile_grammar
from tests.support.matching import accepts, assert_language, vocabulary_of

SPELLINGS = {
    "a": ['"a"', r'"\u0061"'],
    "/": ['"/"', r'"\/"', r'"\u002f"', r'"\u002F"'],
    "\n": [r'"\n"', r'"\u000a"'],
    "\x1f": [r'"\u001f"', r'"\u001F"'],
    "é": ['"é"', r'"\u00e9"'],
    "🍋": ['"🍋"', r'"\ud83c\udf4b"'],
}


def assert_arrays(schema, arrays, **options):
    texts = [json.dumps(array, separators=(",", ":")) for array in arrays]
    snapshot = compile_grammar({"type": "array", "uniqueItems": True, **schema}, whitespace="compact", **options)
    assert_language(snapshot, texts, vocabulary_of(texts, "0123.e"))


@pytest.mark.parametrize("key_order", ["declared", "any"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_key_cannot_be_repeated_in_any_spelling(is_declared, key_order):
    snapshot = compile_grammar(
        {"properties": dict.fromkeys(SPELLINGS if is_declared else (), True)}, key_order=key_order
    )
    for usual, *others in SPELLINGS.values():
        assert accepts(snapshot, f'{{{usual}: {{{usual}: 1}}, "z": 2}}')
        assert not any(accepts(snapshot, f'{{{usual}: 1, "z": 2, {again}: 3}}') for again in (usual, *others))


def test_an_escaped_key_cannot_dodge_the_schema_of_its_value():
    snapshot = compile_grammar({"properties": {"a": {"type": "null"}}, "patternProperties": {"^é": False}})
    texts = ['{"a": null}', r'{"\u0061": 1}', r'{"\u00e9": 1}']
    assert [text for text in texts if accepts(snapshot, text)] == texts[:1]


def test_no_comma_is_allowed_once_all_keys_are_used():
    schema = {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": {"const": 0}}
    texts = ["{}", '{"a":0}', '{"b":0}', '{"a":0,"b":0}', '{"b":0,"a":0}']
    assert_language(compile_grammar(schema, whitespace="compact"), texts, vocabulary_of(texts))


def test_a_unique_item_cannot_be_repeated_in_any_spelling():
    snapshot = compile_grammar({"uniqueItems": True})
    numbers = [["1", "1.0", "1e0"], ["0", "-0", "0.0"], ["0.1", "0.10", "0.10000000000000000001"]]
    for usual, *others in (*SPELLINGS.values(), *numbers, ["null"], ["[]", "[ ]"], ["{}", "{ }"]):
        assert accepts(snapshot, f"[{usual}, true]")
        assert not any(accepts(snapshot, f"[{usual}, true, {again}]") for again in (usual, *others))


def test_unique_items_use_up_a_small_range():
    arrays = [one for size in (2, 3) for one in permutations((9, 10, 11), size)]
    assert_arrays({"items": {"type": "integer", "minimum": 9, "maximum": 11}, "minItems": 2}, arrays)


def test_a_tuple_may_have_few_values_where_earlier_items_cannot_use_them_up():
    schema = {"prefixItems": [{"const": 1}, {"enum": [1, 2]}], "minItems": 2, "maxItems": 2}
    assert_arrays(schema, [[1, 2]])


def test_equal_constants_are_one_item_but_true_is_not_one():
    arrays = [one for size in range(4) for one in permutations((1, True, {"a": 1}), size)]
    assert_arrays({"items": {"enum": [1, 1.0, True, {"a": 1}]}}, arrays)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"items": {"type": "boolean"}, "minItems": 3}, "unsatisfiable"),
        ({"items": {"type": "object"}, "minItems": 201}, "least count of unique objects"),
        ({"prefixItems": [{"enum": [1, 2]}, {"const": 1}], "minItems": 2}, "so few possible values"),
        ({"prefixItems": [{"enum": [1, 2]}, {"const": 1}], "contains": {"const": 3}}, "so few possible values"),
        ({"prefixItems": [{"type": "object"}] * 2, "minItems": 2}, "several required objects or arrays"),
        ({"contains": {"type": "array"}, "minContains": 2}, "several required objects or arrays"),
        ({"items": {"type": "number", "minimum": 1e20}, "minItems": 2}, "more digits than a float"),
    ],
)
def test_unique_items_that_could_run_out_are_refused(keywords, message):
    with pytest.raises(GrammarError, match=message):
        compile_grammar({"type": "array", "uniqueItems": True, **keywords})
