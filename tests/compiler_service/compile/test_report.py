import json

import pytest

from compiler_service import compile_grammar

TIGHT = {"type": "object", "properties": {"answer": {"type": "boolean"}}, "additionalProperties": False}


def test_the_report_measures_the_snapshot_and_is_json():
    snapshot = compile_grammar({"type": "string", "format": "colour"})
    report = json.loads(json.dumps(snapshot.report.as_json()))
    assert report["snapshot_bytes"] == len(snapshot.to_bytes())
    assert report["compile_seconds"] > 0
    assert [finding["place"] for finding in report["warnings"] + report["wide"]] == ["#/format", "#"]
    assert tuple(map(str, snapshot.report.warnings)) == snapshot.warnings


@pytest.mark.parametrize(("keyword", "kind"), [("maxLength", "string"), ("maxItems", "array")])
def test_a_larger_bound_adds_no_states(keyword, kind):
    assert len({compile_grammar({"type": kind, keyword: most}).report.states for most in (40, 400, 65_535)}) == 1


def test_states_grow_with_an_enum_and_no_faster():
    small, large = (
        compile_grammar({"enum": [f"{n:04}-item" for n in range(size)]}).report.states for size in (50, 500)
    )
    assert 5 * small < large < 11 * small


def test_the_forced_share_is_that_of_the_bytes_with_no_alternative():
    assert compile_grammar(["only"], "choice").report.forced_share == 1
    assert compile_grammar("abc[01]", "regex").report.forced_share == 0.75
    assert compile_grammar("[a-z]+", "regex").report.forced_share == 0
    compact, flexible = (compile_grammar(TIGHT, whitespace=one).report.forced_share for one in ("compact", "flexible"))
    assert compact > flexible


def test_each_wide_field_is_named_with_advice():
    fields = {
        "text": {"type": "string"},
        "short": {"type": "string", "maxLength": 9},
        "list": {"type": "array", "items": {"type": "null"}},
        "map": {"type": "object", "additionalProperties": {"type": "null"}},
        "anything": {},
    }
    wide = dict(compile_grammar(TIGHT | {"properties": fields}).report.wide)
    advice = {"text": "maxLength", "list": "maxItems", "map": "additionalProperties", "anything": "give it a type"}
    assert wide.keys() == {f"#/properties/{name}" for name in advice}
    assert all(words in wide[f"#/properties/{name}"] for name, words in advice.items())
    assert compile_grammar(TIGHT).report.wide == ()


@pytest.mark.parametrize(
    ("kind", "source"),
    [("lark", 'start: "a" TEXT\nTEXT: /[^.]+/'), ("gbnf", 'root ::= "a" root | text\ntext ::= [^.]+')],
)
def test_free_text_in_a_grammar_is_reported_with_its_line(kind, source):
    (finding,) = compile_grammar(source, kind).report.wide
    assert finding.place == ("line 2, column 1" if kind == "lark" else "line 1, column 1")
    assert "bound the repetition" in finding.message


def test_a_grammar_that_grows_too_ambiguous_still_has_a_report():
    source = 'root ::= x{0,900} x{0,900}\nx ::= [a-z] x | ""'
    assert compile_grammar(source, "gbnf").report.forced_share == 0
