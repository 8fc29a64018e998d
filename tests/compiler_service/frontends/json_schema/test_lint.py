"""What looks like a constraint and is none gets a warning, with its place and its cure."""

import base64
import json

import pytest
from jsonschema_specifications import REGISTRY

from compiler_service import compile_grammar
from compiler_service.frontends.json_schema.lint import lint
from tests.support.matching import accepts

DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("kind", "keyword", "value", "cure"),
    [
        ("string", "maxLenght", 3, "did you mean 'maxLength'"),
        ("string", "min_length", 3, "did you mean 'minLength'"),
        ("string", "regex", "^a$", "did you mean 'pattern'"),
        ("string", "emum", ["a"], "did you mean 'enum'"),
        ("string", "format", "datetime", "did you mean 'date-time'"),
        ("string", "format", "url", "did you mean 'uri'"),
        ("object", "requried", ["a"], "did you mean 'required'"),
        ("object", "additonalProperties", False, "did you mean 'additionalProperties'"),
        ("object", "oneof", [{}], "did you mean 'oneOf'"),
        ("object", "ref", "#", "did you mean '$ref'"),
        ("integer", "max", 3, "did you mean 'maximum'"),
        ("integer", "gt", 3, "did you mean 'exclusiveMinimum'"),
        ("array", "maxLenght", 3, "did you mean 'maxItems'"),
        ("array", "maxLength", 3, "write 'maxItems'"),
        (["null", "string"], "minimum", 3, "write 'minLength'"),
        ("string", "nullable", True, "add \"null\" to 'type'"),
        ("string", "contentEncoding", "base32", "add a pattern"),
        ("string", "contentMediaType", "application/json", "add a pattern"),
    ],
)
def test_an_ignored_keyword_is_named_with_its_cure(kind, keyword, value, cure):
    (warning,) = compile_grammar({"properties": {"a": {"type": kind, keyword: value}}}).warnings
    assert cure in warning and warning.endswith(f"(at #/properties/a/{keyword})")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "x-maxLength": 1, "_format": "a", "note": "", "when": "", "example": "", "name": ""},
        {"properties": {"maxLenght": {}, "nullable": {"const": {"requried": 1}}}, "default": {"tpye": 1}},
        {"type": ["string", "null"], "nullable": True},
        {"type": "string", "nullable": False},
        {"type": ["array", "string"], "maxLength": 3},
        {"type": "object", "required": [], "requires": "a licence"},
    ],
)
def test_extensions_names_and_data_are_left_alone(schema):
    assert compile_grammar(schema).warnings == ()


def test_no_keyword_of_any_draft_is_taken_for_a_misspelling():
    keywords = {
        name for uri in REGISTRY if "draft-03" not in uri for name in REGISTRY.contents(uri).get("properties", {})
    }
    assert len(keywords) > 50
    assert [name for name in keywords if any("did you mean" in message for _, message in lint({name: 1}))] == []


def test_the_pattern_that_is_offered_for_base64_enforces_it():
    ((_, message),) = compile_grammar({"type": "string", "contentEncoding": "base64"}).report.warnings
    snapshot = compile_grammar({"type": "string", "contentEncoding": "base64", "pattern": message.split()[-1]})
    assert not snapshot.warnings and not accepts(snapshot, '"abc"')
    texts = (base64.b64encode(b"\xfb\xff\x00\x10"[:size]).decode() for size in range(5))
    assert all(accepts(snapshot, json.dumps(text)) for text in texts)


def test_a_constraint_that_a_reference_hides_is_named():
    schema = {"definitions": {"a": {"type": "string"}}, "items": {"$ref": "#/definitions/a", "maxLength": 1}}
    assert compile_grammar(schema).warnings == ()
    (warning,) = compile_grammar({"$schema": DRAFT_7, **schema}).warnings
    assert "put the '$ref' in an 'allOf' (at #/items/maxLength)" in warning
