"""Generated regexes, Lark grammars and GBNF grammars, judged by `re` and `lark`."""

import json
import re
from random import Random

import lark
import pytest

from compiler_service import GrammarError, compile_grammar
from tests.compiler_service.frontends.random_sources import (
    lark_judge,
    random_gbnf,
    random_lark,
    random_regex,
    short_texts,
    texts_over,
)
from tests.support.matching import BYTES, accepts, one_by_one, vocabulary_of, walk
from tests.support.seeds import seeds

ATOMS = ["a", "a", "b", "é", ".", "[ab]", "[^a]", r"\d", r"\D", "[à-🍓]", "(?i:b)", "^", "$", ""]
PYTHON_ATOMS = [*ATOMS, r"\b", r"\B", r"\w", r"\n", r"\Z", "(?m:^)", "(?m:$)", "(?s:.)"]
UNENFORCED = ("nested with another lookaround", "end anchor inside a lookbehind")
UNENFORCED_IN_TERMINALS = (*UNENFORCED, "before its own match", "repeated choice that can be empty")


def compiled(source, kind, valid, excuses=()):
    """The snapshot, or None for a grammar that is empty or that has one of these reasons to be refused."""
    try:
        return compile_grammar(source, kind)
    except GrammarError as error:
        is_empty = "no text matches" in error.reason or "unsatisfiable" in error.reason
        assert not valid if is_empty else any(excuse in error.reason for excuse in excuses), (source, error)
        return None


def assert_walks_end_well(source, snapshot, random, judge):
    for _ in range(4):
        text = walk(snapshot, BYTES, random, limit=24)
        assert text is None or judge(text), (source, text)


@pytest.mark.parametrize("seed", seeds(3))
def test_a_regex_is_pythons_full_match(seed):
    random, texts, checked = Random(seed), texts_over("abB1é\n", 3), 0
    for source in (random_regex(random, PYTHON_ATOMS) for _ in range(25)):
        judge = re.compile(source).fullmatch
        valid = set(filter(judge, texts))
        if snapshot := compiled(source, "regex", valid, UNENFORCED):
            assert {text for text in texts if accepts(snapshot, text)} == valid, source
            assert_walks_end_well(source, snapshot, random, judge)
            checked += 1
    assert checked > 5


@pytest.mark.parametrize("seed", seeds(3))
def test_a_pattern_is_a_search_and_its_negation_finds_nothing(seed):
    random, texts, checked = Random(seed), texts_over("abB1é🍋", 3), 0
    for source in (random_regex(random, ATOMS) for _ in range(20)):
        holds, least = random.random() < 0.6, random.randrange(3)
        schema = {"type": "string", "minLength": least, "maxLength": least + random.randrange(4)}
        schema |= {"pattern": source} if holds else {"not": {"pattern": source}}

        def judge(text, schema=schema, source=source, holds=holds):
            return schema["minLength"] <= len(text) <= schema["maxLength"] and bool(re.search(source, text)) == holds

        valid = set(filter(judge, texts))
        if snapshot := compiled(schema, "json_schema", valid, UNENFORCED):
            assert {text for text in texts if accepts(snapshot, json.dumps(text))} == valid, schema
            assert_walks_end_well(schema, snapshot, random, lambda text, judge=judge: judge(json.loads(text)))
            checked += 1
    assert checked > 5


@pytest.mark.parametrize("seed", seeds(3))
def test_a_terminal_reads_only_the_match_that_python_returns(seed):
    random, texts, checked = Random(seed), texts_over("ab", 6), 0
    for _ in range(25):
        regex = random.choice(["a", "[ab]", ""]) + random_regex(random, ["a", "b", "[ab]", "ab", "", "$", r"\b"])
        source, matches = f'start: T "=" | T "a"~0..2 | T "b" "a"*\nT: /{regex or "a"}/', re.compile(regex or "a").match
        rests = {text: text[found.end() :] for text in texts if (found := matches(text)) and found.end()}
        valid = {text for text, rest in rests.items() if re.fullmatch("a{0,2}|ba*", rest)}
        if snapshot := compiled(source, "lark", valid, (*UNENFORCED_IN_TERMINALS, "empty text")):
            assert {text for text in texts if accepts(snapshot, text)} == valid, source
            checked += 1
    assert checked > 3


@pytest.mark.parametrize("seed", seeds(3))
def test_a_lark_grammar_has_the_texts_that_lark_parses(seed):
    random, texts, checked = Random(seed), texts_over("ab ", 4), 0
    vocabulary = vocabulary_of(texts_over("ab ", 3), map(chr, range(128)))
    for source in (random_lark(random) for _ in range(15)):
        try:
            parses = lark_judge(source)
        except lark.GrammarError:
            with pytest.raises(GrammarError):
                compile_grammar(source, "lark")
            continue
        valid = set(filter(parses, texts))
        if snapshot := compiled(source, "lark", valid, UNENFORCED_IN_TERMINALS):
            assert {text for text in texts if accepts(snapshot, text)} == valid, source
            assert_walks_end_well(source, snapshot, random, parses)

            def check(matcher, text, tokens, source=source):
                assert tokens == one_by_one(matcher, vocabulary), (source, text)

            walk(snapshot, vocabulary, random, check, limit=3)
            checked += 1
    assert checked > 1


@pytest.mark.parametrize("seed", seeds(3))
def test_a_gbnf_grammar_has_the_texts_that_its_rules_derive(seed):
    random, texts, checked = Random(seed), texts_over("abé", 3), 0
    for source, regexes in (random_gbnf(random) for _ in range(20)):
        valid = short_texts(regexes, texts)
        if snapshot := compiled(source, "gbnf", valid):
            assert {text for text in texts if accepts(snapshot, text)} == valid, source
            text = walk(snapshot, BYTES, random, limit=6) or ""
            pieces = sorted({text[start:end] for end in range(len(text) + 1) for start in range(end + 1)})
            assert not text or text in short_texts(regexes, pieces), (source, text)
            checked += 1
    assert checked > 5
