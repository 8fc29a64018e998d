"""Large repeats are counted, not written out. Taking every repeat for a large one lets short texts judge that."""

import json
import re
from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar, limits
from tests.compiler_service.frontends.random_sources import texts_over
from tests.compiler_service.frontends.test_random_grammars import (
    UNENFORCED_IN_TERMINALS,
    assert_walks_end_well,
    compiled,
)
from tests.support.matching import accepts
from tests.support.seeds import seeds

TEXTS = texts_over("ab", 6) + texts_over("aé\n", 3)
HOSTNAME = (  # As zod's z.hostname() has it.
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$"
)


@pytest.fixture
def all_counted(monkeypatch):
    monkeypatch.setattr(limits, "WRITTEN_OUT", 0)
    monkeypatch.setattr(limits, "FEW_WRITTEN_OUT", 0)


def random_repeats(random, depth=2):
    def part():
        atom = random.choice(["a", "b", "b", ".", "[ab]", "[^a]", "(ab)", "(a|bb)"])
        if depth and random.random() < 0.25:
            atom = f"({'|'.join(random_repeats(random, depth - 1) for _ in range(random.choice((1, 1, 2))))})"
        repeat = random.choice(["{2}", "{0,2}", "{1,3}", "{2,3}", "{2,}", "{0,4}", "?", "+", "*"])
        return atom + random.choice(["", repeat, repeat, repeat, f"{repeat}?"])

    return "".join(part() for _ in range(random.choice((1, 2, 2, 3))))


def random_lookahead(random):
    return f"(?{random.choice('=!')}{random_repeats(random, 0)}{random.choice(['', '$'])})" * (random.random() < 0.3)


@pytest.mark.parametrize("seed", seeds(2))
def test_a_counted_regex_is_pythons_full_match(seed, all_counted):
    random = Random(seed)
    for source in (random_lookahead(random) + random_repeats(random) for _ in range(20)):
        judge = re.compile(source).fullmatch
        valid = set(filter(judge, TEXTS))
        if snapshot := compiled(source, "regex", valid):
            assert {text for text in TEXTS if accepts(snapshot, text)} == valid, source
            assert_walks_end_well(source, snapshot, random, judge)


@pytest.mark.parametrize("seed", seeds(2))
def test_a_counted_pattern_agrees_with_lengths_and_negation(seed, all_counted):
    random, texts = Random(seed), [text for text in TEXTS if "\n" not in text]
    for _ in range(20):
        start, end = (random.choice([anchor, anchor, ""]) for anchor in "^$")
        source, holds = start + random_lookahead(random) + random_repeats(random) + end, random.random() < 0.75
        least, most = random.choice([0, 0, 1, 3]), random.choice([3, 5, 10**9, 10**9])
        schema = {"type": "string", "minLength": least, "maxLength": most}
        schema |= {"pattern": source} if holds else {"not": {"pattern": source}}

        def judge(text, least=least, most=most, source=source, holds=holds):
            return least <= len(text) <= most and bool(re.search(source, text)) == holds

        valid = set(filter(judge, texts))
        if snapshot := compiled(schema, "json_schema", valid, ["past the limit"]):
            allowed = {text for text in texts if accepts(snapshot, json.dumps(text))}
            assert allowed <= valid if snapshot.warnings else allowed == valid, schema
            assert_walks_end_well(schema, snapshot, random, lambda text, judge=judge: judge(json.loads(text)))


@pytest.mark.parametrize("seed", seeds(2))
def test_a_counted_terminal_reads_only_the_match_that_python_returns(seed, all_counted):
    random, texts = Random(seed), texts_over("ab", 7)
    for regex in (random_repeats(random, 1) for _ in range(20)):
        source, matches = f'start: T "=" | T "a"~0..2 | T "b" "a"*\nT: /{regex}/', re.compile(regex).match
        rests = {text: text[found.end() :] for text in texts if (found := matches(text)) and found.end()}
        valid = {text for text, rest in rests.items() if re.fullmatch("a{0,2}|ba*", rest)}
        if snapshot := compiled(source, "lark", valid, (*UNENFORCED_IN_TERMINALS, "empty text")):
            allowed = {text for text in texts if accepts(snapshot, text)}
            assert allowed <= valid if snapshot.warnings else allowed == valid, source


@pytest.mark.parametrize(
    ("regex", "longest"),
    [
        (".{1,N}", "é" * 3_000),
        (r"https?://[^\s]{1,N}", "http://" + "x" * 3_000),
        ("[a-z]{1,N}-[0-9]{1,N}", "a-" + "7" * 3_000),
        (r"(\w{1,N} ){1,N}", "to " * 3_000),
        (r"<([^>\\]|\\.){0,N}>", "<" + r"\>" * 3_000 + ">"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("kind", ["regex", "json_schema", "lark"])
def test_a_larger_bound_adds_no_state(kind, regex, longest):
    def compile_with(bound):
        source = regex.replace("N", str(bound))
        if kind == "lark":
            return compile_grammar("start: /" + source.replace("/", r"\/") + "/", kind)
        return compile_grammar(source if kind == "regex" else {"type": "string", "pattern": f"^{source}$"}, kind)

    tight, exact, wide = map(compile_with, (2_999, 3_000, 900_000))
    text = json.dumps(longest) if kind == "json_schema" else longest
    assert (accepts(tight, text), accepts(exact, text)) == (False, True)
    assert abs(len(wide.to_bytes()) - len(exact.to_bytes())) < 50


def test_a_lookahead_bounds_the_length_of_dotted_labels():
    snapshot = compile_grammar({"type": "string", "pattern": HOSTNAME})
    names = [f"{'a' * 63}." * 3 + "b" * size + end for size in (61, 62) for end in ("", ".")]
    for name in (*names, "a" * 63, "a" * 64, "a-.b", "a..b", "db1.internal."):
        assert accepts(snapshot, json.dumps(name)) == bool(re.search(HOSTNAME, name)), name


@pytest.mark.parametrize(
    ("kind", "source"), [("regex", "[[:digit:]]{3}"), ("json_schema", {"pattern": "^[_[:digit:]]+$"})]
)
def test_a_posix_class_is_refused_with_its_cure(kind, source):
    with pytest.raises(GrammarError, match="write it as 0-9"):
        compile_grammar(source, kind)
