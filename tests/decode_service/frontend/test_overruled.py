"""From a model that wants what its schema forbids, to the fields that the reply names."""

from random import Random

import pytest

from benchmarks import walks
from compiler_service import GrammarError
from compiler_service.compile.compiler import compile_source
from decode_service.frontend.output.json_fields import JsonScanner
from decode_service.frontend.output.overruled import Wish, overruled_fields
from guiderail_shared.grammar.snapshot import Preface
from guiderail_shared.grammar.source import SERVED
from tests.support.engines import engine_of, finish, tokens_of
from tests.support.schemas import random_document
from tests.support.scripts import PIECES, Scripted, asking, closed, encode
from tests.support.seeds import seeds

NUMBERS = {"type": "array", "items": {"type": "integer"}}
CASES = [
    ({"type": "string", "maxLength": 7}, '"Main street"', "maxLength"),
    ({"type": "string", "maxLength": 4}, '"Main street"', "maxLength"),
    ({"type": "string", "maxLength": 2}, '"北京市"', "maxLength"),
    ({"type": "string", "maxLength": 11}, '"Main street"', None),
    ({"type": "string", "minLength": 5}, '"Lima"', "minLength"),
    ({"type": "string", "pattern": "^[0-9]{3}$"}, '"12345"', "pattern"),
    ({"type": "string", "pattern": "^[0-9]{3}$", "maxLength": 9}, '"12"', "pattern"),
    ({"type": "string", "format": "date"}, '"2024-13-01"', "format"),
    ({"enum": ["low", "high"]}, '"urgent"', "enum"),
    ({"enum": [1, 2, 3]}, "7", "enum"),
    ({"type": "integer", "maximum": 100}, "250", "maximum"),
    ({"type": "integer", "exclusiveMaximum": 100}, "100", "exclusiveMaximum"),
    ({"type": "integer", "maximum": 100}, "100", None),
    ({"type": "integer", "minimum": 10}, "7", "minimum"),
    ({"type": "integer", "minimum": 10, "maximum": 50}, "75", "maximum"),
    ({"type": "integer", "minimum": 1900, "maximum": 2030}, "1850", "minimum"),
    ({"type": "integer"}, "1e6", "type"),
    ({"type": "integer"}, "true", "type"),
    ({"type": "boolean"}, "7", "type"),
    ({"enum": [{"a": 1}, {"a": 2}]}, '{"a": 3}', "enum"),
    ({"enum": [["x"], ["y"]]}, '["z"]', "enum"),
    ({"type": "integer", "minimum": 0}, "-7", "minimum"),
    ({"type": "integer", "multipleOf": 5}, "7", "multipleOf"),
    ({"type": "integer"}, "40.5", "type"),
    ({"type": "integer"}, "null", "type"),
    ({"type": "string"}, "null", "type"),
    ({"anyOf": [{"type": "null"}, {"type": "string", "maxLength": 3}]}, '"Lima"', "maxLength"),
    (NUMBERS | {"maxItems": 2}, "[1, 2, 3]", "maxItems"),
    (NUMBERS | {"maxItems": 2}, "[1, 2]", None),
    ({"type": "array", "maxItems": 1}, '["Lima", "Main"]', "maxItems"),
    (NUMBERS | {"minItems": 1}, "[]", "minItems"),
    (NUMBERS | {"minItems": 2}, "[1]", "minItems"),
    ({"type": "object", "maxProperties": 1}, '{"a": 1, "b": 2}', "maxProperties"),
]


def reported(schema, script, **options):
    request = asking(0, schema, **options)
    text, wishes = b"", []
    for token in tokens_of(finish(engine_of(Scripted(script), PIECES, encode=encode, free_rows=9), request)[0]):
        wishes += [] if token.wish is None else [Wish(len(text), PIECES.tokens[token.wish])]
        text += PIECES.tokens[token.id]
    # Off its script this model wants nonsense, so only its first wish counts.
    found = overruled_fields(text, wishes[:1], Preface.read(request.snapshot.data).outline)
    return [(one["field"], one["keyword"]) for one in found]


# A fixed layout forces brackets and opening quotes without asking the model, but never the end of a string or a number.
SPACED = [(*case, "spaced") for case in CASES if case[1][0] not in "[{n"]


@pytest.mark.parametrize(("schema", "value", "keyword", "whitespace"), [(*case, "flexible") for case in CASES] + SPACED)
def test_a_value_that_a_bound_ends_or_bends_is_named_with_its_keyword(schema, value, keyword, whitespace):
    outer = closed(**{"a/b": {"type": "array", "prefixItems": [{"type": "null"}, closed(v=schema, w="null")]}})
    script = f'{{"a/b": [null, {{"v": {value}, "w": null}}]}}'
    found = reported(outer, script, style={"whitespace": whitespace})
    assert found == ([("/a~1b/1/v", keyword)] if keyword else [])


@pytest.mark.parametrize(
    ("schema", "script", "found"),
    [
        ({"type": "integer", "maximum": 100}, "250", [("", "maximum")]),
        ({"type": "string", "maxLength": 4}, '"Main street"', [("", "maxLength")]),
        (NUMBERS | {"uniqueItems": True}, "[7, 7]", [("/1", "uniqueItems")]),
        ({"type": "object", "additionalProperties": {"maximum": 9}}, '{"0": 12}', [("/0", "maximum")]),
        (closed(width="integer"), '{"width": 40, "height": 30}', []),
        (closed(width="integer"), '{"width": "40"}', []),
        (closed(width="integer", n="null"), '{"width": 1,250, "n": null}', [("/width", "type")]),
        (closed(level={"enum": ["low", "high"]}), '{"level": "highest"}', [("/level", "enum")]),
        (closed(name="string"), '{"name": "Lima", "n": 1}', []),
        (closed(name="string"), "Based on the text", []),
        (closed(name="string", n="null"), '{"name": "Lima"}', []),
    ],
)
def test_roots_items_and_maps_are_named_but_layout_keys_and_quotes_overrule_nothing(schema, script, found):
    assert reported(schema, script) == found


@pytest.mark.parametrize(("text", "wanted"), [('"low"', b"Low"), ('"é"', b"\\u")])
def test_another_spelling_of_the_same_choice_is_not_overruled(text, wanted):
    outline = Preface.read(asking(0, {"enum": ["low", "é"]}).snapshot.data).outline
    assert overruled_fields(text.encode(), [Wish(1, wanted)], outline) == []
    assert overruled_fields(text.encode(), [Wish(1, b"high")], outline) == [{"field": "", "keyword": "enum"}]


def test_a_reply_that_was_cut_names_the_values_that_it_finished():
    outline = Preface.read(asking(0, closed(a={"maxLength": 1}, b={"maxLength": 1})).snapshot.data).outline
    wishes = [Wish(7, b"y"), Wish(15, b"y"), Wish(15, b",")]
    assert overruled_fields(b'{"a":"x","b":"x', wishes, outline) == [{"field": "/a", "keyword": "maxLength"}]


@pytest.mark.parametrize("seed", seeds(2))
def test_any_wish_anywhere_in_any_document_names_values_that_exist(seed):
    random, found = Random(f"wishes {seed}"), 0
    for _ in range(60):
        try:
            snapshot = compile_source(random_document(random), "json_schema", SERVED, {})
        except GrammarError:
            continue
        whole = (walks.walk(snapshot, random, steps=200) or "").encode()
        for text in (whole, whole[: random.randint(0, len(whole))]):
            wishes = [Wish(offset, random.choice(PIECES.tokens)) for offset in range(len(text) + 1) for _ in range(9)]
            pointers = {one["field"] for one in overruled_fields(text, wishes, snapshot.outline)}
            assert pointers <= {span.pointer for span in JsonScanner().feed(text, is_last=True)}
            found += len(pointers)
    assert found > 10
