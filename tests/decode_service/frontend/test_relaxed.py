"""Which fields a relaxed tail frees, and that the constraints listed as broken are those that `jsonschema` finds."""

import json

import pytest
from jsonschema import Draft202012Validator, FormatChecker

from compiler_service import GrammarError
from decode_service.frontend.output.json_fields import violations
from guiderail_shared.grammar.source import Tail
from shared import Snapshot
from tests.support.engines import compiled
from tests.support.matching import accepts

SHORT = {"type": "string", "maxLength": 2}


def relaxed(properties, fields=(), root=None, **options):
    schema = {"type": "object", "properties": properties, "$defs": {"short": SHORT}, **(root or {})}
    return schema, Snapshot.from_bytes(compiled(schema, "json_schema", tail=Tail(fields=fields), **options).data)


@pytest.mark.parametrize(
    ("properties", "fields", "free"),
    [
        ({"a": SHORT, "b": SHORT, "c": SHORT}, (), "c"),
        ({"a": SHORT, "b": SHORT, "c": SHORT}, ("b", "c"), "bc"),
        ({"a": SHORT, "b": {"$ref": "#/$defs/short", "x-relaxed": True}, "c": {"enum": ["x"]}}, ("c",), "bc"),
    ],
)
def test_the_core_keeps_its_whole_schema_and_the_tail_its_type(properties, fields, free):
    _, snapshot = relaxed(properties, fields)
    assert "".join(name for name in properties if accepts(snapshot, json.dumps({name: "long"}))) == free
    assert not any(accepts(snapshot, json.dumps({name: 1})) for name in properties)


@pytest.mark.parametrize(
    ("tail", "values"),
    [
        ({"type": "string", "minLength": 2, "pattern": "^é", "format": "date"}, ["", "éa", "2024-02-29"]),
        ({"allOf": [{"$ref": "#/$defs/short"}, {"enum": ["é", "long"]}]}, ["é", "long", "longer"]),
        ({"anyOf": [SHORT, {"type": "null"}]}, [None, "a", "long"]),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 9, "multipleOf": 3}, [0, 3, 10]),
        ({"type": "array", "prefixItems": [{"const": 1}], "items": SHORT, "maxItems": 2}, [[1, "a"], [2, "long", ""]]),
        ({"type": "object", "properties": {"a": SHORT}, "additionalProperties": False}, [{"a": ""}, {"b": 1, "a": 1}]),
    ],
)
def test_every_broken_constraint_is_listed(tail, values):
    schema, snapshot = relaxed({"ok": {"type": "boolean"}, "why": tail}, ("why",))
    for value in values:
        text = json.dumps({"ok": True, "why": value})
        errors = Draft202012Validator(schema, format_checker=FormatChecker()).iter_errors(json.loads(text))
        paths = ([step for step in error.relative_schema_path if step not in ("allOf", 0, 1)] for error in errors)
        assert accepts(snapshot, text)
        assert {one["keyword"] for one in violations(text.encode(), snapshot.checks)} == {path[2] for path in paths}


def test_the_branches_of_a_union_may_end_alike():
    branches = [{"properties": {"k": {"const": k}, "why": SHORT}, "required": ["k"]} for k in "ab"]
    _, snapshot = relaxed({}, root={"oneOf": branches})
    assert [accepts(snapshot, json.dumps({"k": k, "why": "long"})) for k in "abc"] == [True, True, False]


def test_a_cut_text_is_checked_as_far_as_it_goes():
    _, snapshot = relaxed({"a": SHORT, "b": SHORT}, ("a", "b"))
    text = b'{"a": "long", "b": "lo\\"nger"}'
    found = [[one["field"] for one in violations(text[:end], snapshot.checks)] for end in range(len(text) + 1)]
    assert found == [[]] * 12 + [["/a"]] * (len(text) - 13) + [["/a", "/b"]] * 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"properties": {"a": {"type": "string", "format": "date"}}}, "needs a tail"),
        ({"properties": {"a": SHORT, "b": {"type": "integer"}}}, "needs a tail"),
        ({"properties": {"a": SHORT | {"x-relaxed": True}, "b": SHORT}}, "before the core field 'b'.*#/properties/a"),
        ({"properties": {"a": SHORT}, "fields": ("z",)}, "'z', which is no property"),
        (
            {"properties": {"a": SHORT}, "root": {"dependentSchemas": {"a": {"properties": {"b": SHORT}}}}},
            "needs a tail",
        ),
        ({"properties": {"a": {"type": "object"}}, "fields": ("a",), "extra_keys": "declared"}, "extra_keys"),
        ({"properties": {"a": SHORT}, "key_order": "any"}, "key_order"),
        (
            {"properties": {"a": SHORT}, "root": {"anyOf": [{"properties": {"a": {"minLength": n}}} for n in (1, 2)]}},
            "alternatives",
        ),
    ],
)
def test_a_tail_that_cannot_be_had_is_refused(arguments, cause):
    with pytest.raises(GrammarError, match=cause):
        relaxed(**arguments)
