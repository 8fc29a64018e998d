"""Tokens by number and negated tokens, in GBNF and in llguidance's dialect."""

from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar
from compiler_service.analysis.compatibility import Verdict, compare
from compiler_service.compile.jobs import CompileJob
from guiderail_shared.grammar.source import CompileOptions, Source
from shared import Matcher, Snapshot
from tests.support.guidance_judge import END, VOCABULARY
from tests.support.matching import allowed, one_by_one, takes

ALL = set(range(len(VOCABULARY))) - {END}


def matcher_of(source, kind="gbnf"):
    return Matcher(Snapshot.from_bytes(compile_grammar(source, kind, vocabulary=VOCABULARY).to_bytes()), VOCABULARY)


@pytest.mark.parametrize(
    ("kind", "name", "tokens"),
    [
        ("gbnf", "<[257]>", {257}),
        ("gbnf", "!<[97]>", ALL - {97}),
        ("gbnf", "!<think>", ALL - {257}),
        ("guidance", "<[97,255-257]>", {97, 255, 257}),
        ("guidance", "<[^0-96,99-258]>", {97, 98}),
        ("guidance", "<[*]>", ALL),
    ],
)
def test_a_set_allows_its_tokens_but_never_the_end_of_the_reply(kind, name, tokens):
    matcher = matcher_of(f"root ::= {name}" if kind == "gbnf" else f"start: {name}", kind)
    assert allowed(matcher) == one_by_one(matcher, VOCABULARY) == tokens
    matcher.accept(max(tokens))
    assert matcher.is_finished


def test_a_token_is_read_both_as_one_of_a_set_and_as_text():
    start, random = matcher_of('root ::= <think> !</think>{1,3} ".." | <[97]> "b" | "ac"'), Random(0)
    good = [(257, *b"x.."), (257, *b"....."), (257, 257, *b".."), b"ab", b"ac"]
    bad = [(257, *b".."), (257, *b"......"), (257, 258, *b"..")]
    assert [tokens for tokens in good + bad if takes(start, *tokens, END)] == good
    for token in (257, *random.choices(b"..x", k=3)):
        assert allowed(start) == one_by_one(start, VOCABULARY)
        start.accept(token)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("root ::= <[259]>", "has no token 259, since its last is 258"),
        ("root ::= !<other>", "has no added token <other>"),
        ("root ::= !<[0-258]>", "has no token that"),
        ('root ::= "a" <|end|> "b"', "ends this model's reply"),
        ('root ::= turn "b"\nturn ::= "(" turn | <[256]>', "ends this model's reply"),
        ("root ::= <|end|>{2}", "ends this model's reply"),
        ("root ::= " + " | ".join(f"<[{n // 200}-{n % 200 + 9}]>" for n in range(1_001)), "limit of 1,000"),
    ],
    ids=range(7),
)
def test_a_token_that_the_model_cannot_write_there_is_refused(source, message):
    with pytest.raises(GrammarError, match=message):
        matcher_of(source)


def test_the_end_token_may_be_named_where_the_text_may_end():
    assert allowed(matcher_of('root ::= turn+\nturn ::= "(" turn | <|end|> "."?')) == {ord("("), END}


def test_without_a_model_a_set_is_not_compared_with_text():
    text, tokens = (
        CompileJob(Source(kind="gbnf", text=f"root ::= {one}"), CompileOptions()) for one in ('"a"', "<[97]>")
    )
    assert compare(text, tokens) == compare(tokens, text) == Verdict(is_decided=False)
