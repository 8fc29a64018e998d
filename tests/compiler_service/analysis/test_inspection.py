import re

import lark
import pytest

from compiler_service.analysis.inspection import inspect
from guiderail_shared.grammar.source import Source
from tests.support.paths import EXAMPLES
from tests.support.schemas import is_valid

GRAMMARS = sorted((EXAMPLES / "grammars").glob("*.lark"))
PROPERTIES = {
    "name": {"type": "string", "minLength": 20},
    "mail": {"type": "string", "format": "email"},
    "when": {"type": "string", "format": "date-time"},
    "tags": {"type": "array", "items": {"enum": ["é", "b"]}, "uniqueItems": True},
    "next": {"anyOf": [{"$ref": "#"}, {"type": "number"}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}


def samples(source, seed=0, **options):
    drawn = inspect(source, options, text=None, samples=8, seed=seed)["samples"]
    assert len(drawn) == 8 and len(set(drawn)) > 2
    return drawn


@pytest.mark.parametrize("options", [{}, {"whitespace": "flexible", "key_order": "any", "extra_keys": "allow"}])
def test_samples_of_a_schema_are_valid_and_follow_the_seed(options):
    source = Source.of_schema(SCHEMA)
    drawn = samples(source, **options)
    assert all(is_valid(SCHEMA, text) for text in drawn)
    assert drawn == samples(source, **options) != samples(source, 1, **options)
    assert all(re.search(r'"name": "[a-z]{3,}( [a-z]{3,})+"', text) for text in drawn)


@pytest.mark.parametrize("path", GRAMMARS, ids=lambda path: path.stem)
def test_samples_of_a_lark_grammar_parse(path):
    parser = lark.Lark(path.read_text())
    assert all(parser.parse(text) for text in samples(Source(kind="lark", text=path.read_text())))


def test_samples_of_a_regex_match_and_are_short():
    pattern = r"[A-Z]{2}-\d+ \w+ .*"
    assert all(re.fullmatch(pattern, text) and len(text) < 60 for text in samples(Source(kind="regex", text=pattern)))


@pytest.mark.parametrize(
    ("text", "matches", "offset", "line", "column", "expected"),
    [
        ("猫\nid 7", True, 6, 2, 5, "'0' to '9' or the end of the text"),
        ("猫\nid ", False, 5, 2, 4, "'0' to '9'"),
        ("猫\nix", False, 3, 2, 2, "'d '"),
        ("狗", False, 0, 1, 1, repr("猫\nid ")),
        ("猫\ud800", False, 1, 1, 2, repr("\nid ")),
    ],
    ids=range(5),
)
def test_a_match_says_where_the_text_stops_and_what_was_expected(text, matches, offset, line, column, expected):
    match = inspect(Source(kind="regex", text=r"猫\nid [0-9]+"), {}, text=text, samples=0, seed=0)["match"]
    assert match == {"matches": matches, "offset": offset, "line": line, "column": column, "expected": expected}


def test_a_sample_that_names_a_token_matches():
    source = Source(kind="gbnf", text='root ::= <think> "a"')
    (sample,) = inspect(source, {}, samples=1)["samples"]
    assert sample == "<think>a" and inspect(source, {}, text=sample)["match"]["matches"]


def test_a_sample_that_takes_too_much_work_is_left_out(monkeypatch):
    monkeypatch.setattr("compiler_service.rules.speller._WORK", 5)
    source = Source.of_schema({"type": "array", "items": {"type": "string"}, "minItems": 500})
    assert inspect(source, {}, samples=1)["samples"] == []


def test_a_text_is_matched_as_a_decoder_could_write_it_unless_options_say_otherwise():
    source, text = Source.of_schema({"properties": {"a": {}, "b": {}}}), '{\n  "b": 1,\n  "a": 2\n}'
    styles = {}, {"whitespace": "spaced"}, {"key_order": "declared"}
    assert [inspect(source, style, text=text)["match"]["matches"] for style in styles] == [True, False, False]


def test_a_schema_within_a_guidance_grammar_also_takes_a_decoders_defaults_for_a_text():
    source = Source(kind="guidance", text='start: "SET " %json {"properties": {"a": {}, "b": {}}}')
    styles = ({}, {"whitespace": "spaced"}, {"key_order": "declared"})
    found = [inspect(source, style, text='SET {"b":1,"a":2}')["match"]["matches"] for style in styles]
    assert found == [True, False, False]
