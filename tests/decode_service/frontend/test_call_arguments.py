"""Arguments that are not written as JSON are held to their schema as JSON is, and are read back to the same values."""

import json
import re
from random import Random

import pytest

from benchmarks import tool_formats
from benchmarks.local_frontend import read
from compiler_service import GrammarError, compile_grammar
from decode_service.frontend.errors import RequestError
from decode_service.grammars.link import RefusedError
from tests.decode_service.frontend.test_families import reading
from tests.support.call_templates import HELLO, SYNTAXES, frontend_of, offering, written
from tests.support.matching import accepts, takes
from tests.support.schemas import is_valid, random_document, random_value
from tests.support.scripts import closed

TEXT_OR_MANY = {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}, {"type": "array", "maxItems": 1}]}
BY_KIND = {
    "oneOf": [
        closed(v="integer", w="boolean", kind={"const": "a"}),
        closed(v="string", w="string", kind={"const": "b"}),
    ]
}


def read_back(name, schema, arguments):
    found = reading(frontend_of(name), written(name, arguments), offering(schema))
    return found and found[1][0][1]


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        ({"type": "string"}, ["", "2", "null", " a\n", "\n\n", "\"'\\n\t\x01", "<é</p", "{"], []),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "猫🍋\n"], ["é", "abcd"]),
        ({"type": "string", "pattern": "^[0-9]+\n?$"}, ["007", "1\n"], ["", "1a"]),
        ({"enum": ["a", "ab\n", "it's", 1, None]}, ["a", "ab\n", "it's", 1, None], ["b", 2, True]),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, [["a", "", "b"]], [["a", "a"], ["", ""]]),
        ({"type": "array", "uniqueItems": True, "contains": {"const": 1}}, [[[], 1]], [[[], []], [2]]),
        (TEXT_OR_MANY, ["2", 12, "12.5", "[WIP] a", "[1, 2]", [1], "True"], []),
        ({}, [{"a b": [1.5, {"c": None}], "d": "x"}, False, "text", -1], []),
        ({}, ["[1 2 3]", "[1\n.5]", "[tr ue]", '{"a"=1}', '{"a": 1)'], []),
    ],
)
def test_a_value_is_allowed_exactly_if_it_is_valid_and_keeps_its_type(name, value, good, bad):
    schema = closed(v=value)
    assert all(is_valid(schema, json.dumps({"v": one})) == (one in good) for one in good + bad if one is not True)
    for one in good:
        assert json.dumps(read_back(name, schema, {"v": one})) == json.dumps({"v": one})
    assert [read_back(name, schema, {"v": one}) for one in bad] == [None] * len(bad)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45"])
def test_a_type_that_hangs_on_a_later_argument_is_read_by_that(name):
    for arguments in ({"v": 2, "w": True, "kind": "a"}, {"v": "2", "w": "true", "kind": "b"}):
        assert read_back(name, BY_KIND, arguments) == arguments


def test_a_value_is_a_string_where_a_negation_needs_one():
    schema = {"type": "object", "not": {"additionalProperties": {"type": "integer"}}}
    for arguments in ({"a": "2"}, {"a": 2, "b": "x"}, {"a": 2, "b": "3"}):
        assert read_back("qwen3_coder", schema, arguments) == arguments


@pytest.mark.parametrize(("name", "tag"), [("qwen3_coder", "</parameter>"), ("glm47", "</arg_value>")])
def test_no_string_can_hold_the_closing_tag(name, tag):
    schema = closed(v={"type": ["string", "array"]})
    assert read_back(name, schema, {"v": f"a{tag[:-1]}b"}) == {"v": f"a{tag[:-1]}b"}
    assert read_back(name, schema, {"v": f"a{tag}b"}) is read_back(name, schema, {"v": [f"a{tag}b"]}) is None
    with pytest.raises(RequestError, match=r"the tool 'f': .*cannot hold.*\(at #/properties/v\)"):
        frontend_of(name).prepare(offering(closed(v={"const": tag})))


def test_a_key_that_a_notation_cannot_write_is_refused_with_its_place():
    with pytest.raises(RequestError, match=r"the tool 'f': .*no way to write the key 'a>b' \(at #\)"):
        frontend_of("qwen3_coder").prepare(offering(closed(**{"a>b": "string"})))


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_declared_key_with_brackets_is_written_as_templates_write_it(name):
    arguments = {"page[size]": 1, "f(x, y)": 2}
    assert read_back(name, closed(**dict.fromkeys(arguments, "integer")), arguments) == arguments


def test_a_space_before_pythons_equals_sign_never_joins_the_key():
    assert reading(frontend_of("pythonic"), "[f(n = 1)]", offering({"type": "object"})) is None


def custom(syntax, definition):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "f", "format": grammar}}]}


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_custom_tools_input_follows_its_grammar(name):
    frontend, fields = frontend_of(name), custom("lark", 'start: ("+" /.*/ "\\n")+')
    for text, is_allowed in (('+"a" </b>\n+12\n', True), ("12\n", False)):
        builder, tokens = frontend.prepare(fields), frontend.encode(written(name, {"input": text}))
        assert takes(frontend.matcher(builder), *tokens, min(frontend.vocabulary.stop_tokens)) == is_allowed
        assert not is_allowed or read(builder, tokens).calls[0].arguments == text


def test_a_custom_tools_input_cannot_hold_the_closing_tag():
    frontend = frontend_of("qwen3_coder")
    matcher = frontend.matcher(frontend.prepare(custom("regex", "(?s).{0,40}") | {"tool_choice": "required"}))
    start = written("qwen3_coder", {"input": "§"}).partition("§")[0]
    assert takes(matcher, *frontend.encode(start + "a</parameter b"))
    assert not takes(matcher, *frontend.encode(start + "a</parameter>"))
    for fields in (custom("lark", "start: (A | B)+\nA: /[<>]/\nB: /[a-z\\/]/"), custom("regex", "a</parameter>")):
        with pytest.raises(RefusedError, match="the tool 'f': this model ends an input with </parameter>"):
            frontend.prepare(fields)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 120), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SYNTAXES)
def test_under_random_schemas_walks_are_valid_and_what_json_allows_is_allowed(name, seeds):
    frontend, valid = frontend_of(name), 0
    for seed in seeds:
        random = Random(seed)
        schema = random_document(random, "object")
        if seed % 2:
            inner = json.dumps(random_document(random)).replace('"#"', '"#/properties/a"')
            schema = {"$schema": json.loads(inner)["$schema"], **closed(a=json.loads(inner))}
        try:
            as_json = compile_grammar(schema, whitespace="flexible", key_order="any", extra_keys="auto")
            frontend.prepare(offering(schema))
        except GrammarError:
            continue
        except RequestError as error:
            assert "no way to write the key" in str(error), seed
            continue
        for _ in range(4):
            for outcome, details in tool_formats.walk_outcomes(frontend, schema, random):
                assert outcome in ("valid", "unfinished"), (seed, details)
                valid += outcome == "valid"
        for _ in range(12):
            arguments = {"a": random_value(random)} if seed % 2 else random_value(random, of="object")
            text = json.dumps(arguments, ensure_ascii=False)
            has_own_spelling = not re.search(r'é\\"":', text) and "uniqueItems" not in json.dumps(schema)
            if has_own_spelling and accepts(as_json, text):
                found = read_back(name, schema, arguments)
                assert found is not None and is_valid(schema, json.dumps(found)), (seed, text)
                assert found == arguments or "12" in arguments.values(), (seed, text)
    assert valid >= len(seeds)
