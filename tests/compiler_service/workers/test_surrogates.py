"""A lone surrogate is valid in JSON and is no text. Wherever one stands, a worker's answer can be stored and sent."""

import json

import pytest

from compiler_service import GrammarError
from compiler_service.compile.jobs import CompileJob, run_job
from guiderail_shared.grammar.source import SERVED, CompileOptions, Source, Tail
from shared import Snapshot
from tests.support.matching import BYTES

LONE = "\ud83d"
STRING = {"type": "string"}
SCHEMAS = [
    *({keyword: LONE} for keyword in ("format", "pattern", "const", "type", "description", "$id", "$ref", "$schema")),
    *({keyword: [LONE]} for keyword in ("enum", "required", "examples")),
    *({keyword: {LONE: STRING}} for keyword in ("properties", "patternProperties", "dependentSchemas", "const")),
    {f"maxLength{LONE}": 1},
    {"$ref": f"#/$defs/{LONE}", "$defs": {LONE: {"format": "colour"}}},
    {"$ref": f"#{LONE}", "$defs": {"a": {"$anchor": LONE}}},
    {"properties": {LONE: False}, "required": [LONE], "type": "object"},
    {"properties": {LONE: {"type": "string", "maxLength": 1, "x-relaxed": True}}, "type": "object"},
    {"properties": {"a": {"items": {"properties": {LONE: STRING}}, "x-relaxed": True}}, "type": "object"},
    {"propertyNames": {"enum": [LONE, "a"]}, "minProperties": 1},
    {"not": {"const": LONE}},
    {"pattern": f"[{LONE}-{LONE}]|(?<{LONE}>a)"},
    {"pattern": rf"\p{{{LONE}}}"},
    {"uniqueItems": True, "minItems": 2, "items": {"enum": [{LONE: LONE}, [LONE], LONE]}},
]
SOURCES = [
    *map(Source.of_schema, SCHEMAS),
    Source.of_schema([LONE], "choice"),
    *(Source(kind="regex", text=text) for text in (r"\ud83d", r"a|[\ud800-\udfff]", r"[\ud83d-a]")),
    *(Source(kind="lark", text=f"start: {text}") for text in (r'"\ud83d"', r'"a" | /\ud83d/', r'"\ud83d".."a"')),
    *(Source(kind="gbnf", text=f"root ::= {text}") for text in (r'"\ud83d"', r'"a" | [\ud83d]')),
]


@pytest.mark.parametrize("source", SOURCES, ids=range(len(SOURCES)))
@pytest.mark.parametrize(
    "options", [SERVED, CompileOptions(is_shown=True, tail=Tail(is_needed=False))], ids=["served", "shown and relaxed"]
)
def test_the_answer_is_a_snapshot_or_a_refusal_that_is_text(source, options):
    try:
        snapshot, report = run_job(CompileJob(source, options, vocabulary=BYTES.to_bytes(), with_report=True))
    except GrammarError as error:
        assert LONE not in str(error)
    else:
        assert LONE not in json.dumps([report, Snapshot.from_bytes(snapshot).warnings], ensure_ascii=False)


@pytest.mark.parametrize("keyword", ["format", "$ref", "pattern"])
def test_a_keyword_that_needs_one_is_refused_with_the_cause(keyword):
    schema = {"type": "array", "minItems": 1, "items": {"type": "string", keyword: f"a{LONE}"}}
    with pytest.raises(GrammarError, match="holds a lone surrogate") as caught:
        run_job(CompileJob(Source.of_schema(schema), SERVED))
    assert caught.value.pointer.startswith("/items")


def test_a_warning_quotes_the_escape():
    snapshot, _ = run_job(CompileJob(Source.of_schema({"properties": {LONE: {"format": "colour"}}}), SERVED))
    assert Snapshot.from_bytes(snapshot).warnings[0].endswith(r"(at #/properties/\ud83d/format)")
