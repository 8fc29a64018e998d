"""From a structural tag to its frame. Each is checked against a regex for its language, on every short text."""

import re
from functools import cache
from itertools import product

import pytest

from compiler_service import compile_grammar
from compiler_service.compile.frames import join_frame
from decode_service.frontend.constraints.structural_tags import parse_tag
from decode_service.frontend.constraints.tag_frames import TagFrame
from decode_service.frontend.errors import RequestError
from guiderail_shared.grammar.frame import Frame
from guiderail_shared.grammar.source import CompileOptions
from guiderail_shared.parser.earley import Parser
from guiderail_shared.parser.reading import read_text
from shared import Matcher, Vocabulary
from tests.support.matching import takes
from tests.support.models import END
from tests.support.templates import tokenizer_with

ONE = {"type": "json_schema", "json_schema": {"const": 1}, "style": "json", "excludes": []}
ANY = {"type": "any_text"}


@cache
def model():
    return (tokenizer := tokenizer_with("hermes")), Vocabulary.from_tokenizer(tokenizer)


def compiled(fields):
    tag = TagFrame(parse_tag(fields, "tag"), CompileOptions(), model()[1])
    parts = {
        place: compile_grammar(part.grammar.parsed(), part.grammar.kind, whitespace="spaced")
        for place, part in tag.parts.items()
    }
    return join_frame(Frame.model_validate_json(tag.source({place: place for place in parts}).text), parts)


def text(value):
    return {"type": "const_string", "value": value}


def tag(begin, content=ONE, end=">"):
    return {"begin": begin, "content": content, "end": end}


def triggered(**fields):
    return {"type": "triggered_tags", "triggers": ["<a"], "tags": [tag("<a"), tag("<ab", text(""))], **fields}


def separated(**fields):
    return {"type": "tags_with_separator", "tags": [tag("<"), tag("", end="")], "separator": "a", **fields}


def repeated(least, most):
    return {"type": "repeat", "min": least, "max": most, "content": {"type": "regex", "pattern": "a|b1"}}


FREE, CALL = "((?!<a).)*", "<a[1b]>"
LANGUAGES = [
    (triggered(), f"({FREE}{CALL})*{FREE}"),
    (triggered(at_least_one=True), f"({CALL}{FREE})+"),
    (triggered(stop_after_first=True), f"{FREE}({CALL})?"),
    (triggered(at_least_one=True, stop_after_first=True), CALL),
    (triggered(excludes=["bb"]), f"((?!<a|bb).|{CALL})*"),
    (triggered(triggers=["<", "ab"], tags=[tag("<"), tag("ab", end="")]), "((?!<|ab).|<1>|ab1)*"),
    (separated(), "((<1>|1)(a(<1>|1))*)?"),
    (separated(at_least_one=True, stop_after_first=True), "<1>|1"),
    ({"type": "tag", **tag("<", ANY, ["a>", "b"])}, "<((?!a>|b).)*(a>|b)"),
    ({"type": "tag", **tag("b", triggered(), "b")}, f"b((?!<a|b).|{CALL})*b"),
    ({"type": "sequence", "elements": [ANY | {"excludes": ["ab"]}, text(">")]}, "((?!ab).)*>"),
    ({"type": "or", "elements": [{"type": "plus", "content": text("a")}, text("b"), text("")]}, "a*|b"),
    (
        {"type": "star", "content": {"type": "optional", "content": {"type": "grammar", "grammar": 'root ::= "ab"'}}},
        "(ab)*",
    ),
    (repeated(2, 3), "(a|b1){2,3}"),
    (repeated(2, -1), "(a|b1){2,}"),
    (repeated(0, 0), ""),
    ({"type": "dispatch", "rules": [["<", ONE], ["ab", text(">")]]}, "((?!<|ab).|<1|ab>)*"),
    ({"type": "dispatch", "rules": [["<", ONE]], "loop": False, "excludes": ["b"]}, "[^<b]*(<1)?"),
]
TEXTS = ["".join(letters) for length in range(6) for letters in product("<>ab1", repeat=length)]


@pytest.mark.parametrize(("form", "regex"), LANGUAGES, ids=[regex for _, regex in LANGUAGES])
def test_a_format_has_its_language(form, regex):
    parser = Parser(compiled({"type": "structural_tag", "format": form}).rules)
    start = parser.start()
    for one in [*TEXTS, "<a1><ab>", "<a1>b<a1>a", "b<ab>b"]:
        row = read_text(parser, start.threads, one.encode())[1] if one else start
        assert row.complete == bool(re.fullmatch(regex, one)), one


def test_structures_and_triggers_may_name_special_tokens():
    tokenizer, vocabulary = model()
    structures = [
        {"begin": begin, "schema": {"const": 1}, "end": "</tool_call>"} for begin in ("[ARGS]f", "<tool_call>")
    ]
    snapshot = compiled({"structures": structures, "triggers": ["[ARGS]", "<tool_call>"]})

    def accepts(tokens):
        return takes(Matcher(snapshot, vocabulary), *tokens, END)

    assert accepts(tokenizer.encode("Hm. [ARGS]f1</tool_call> and <tool_call>1</tool_call>."))
    assert not accepts(tokenizer.encode("[ARGS]g")) and not accepts(tokenizer.encode("<tool_call>2</tool_call>"))
    assert not accepts([*tokenizer.encode("[AR"), *tokenizer.encode("GS]")])


def nested(depth):
    form = ANY
    for _ in range(depth):
        form = {"type": "optional", "content": form}
    return form


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"type": "any_tokens"}, "'any_tokens'"),
        (ANY | {"max_tokens": 5}, "max_tokens"),
        (ONE | {"style": "qwen_xml"}, "'qwen_xml'"),
        (ONE | {"excludes": ["a"]}, "excludes"),
        (triggered(triggers=["b"]), "tag.format.tags.0.begin"),
        (triggered(triggers=[""]), "tag.format.triggers.0"),
        (triggered(tags=[tag("<a", {"type": "regex"})]), "tag.format.tags.0.content.pattern: Field required"),
        ({"type": "token", "token": 5}, "no added token 5"),
        (text("a<end>"), "<end> ends a reply"),
        (text("\ud83d"), "surrogate"),
        (repeated(3, 2), "min is greater"),
        (repeated(0, 10**12), "past the limit"),
        (nested(400), "nest"),
    ],
)
def test_what_is_left_out_is_refused_by_name(form, cause):
    with pytest.raises(RequestError, match=cause):
        compiled({"format": form})
