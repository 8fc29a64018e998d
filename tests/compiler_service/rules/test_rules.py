"""The parts of the intermediate form that JSON Schema and regexes do not reach."""

import itertools
import re
from random import Random

import lark
import pytest

from compiler_service import GrammarError, compile_grammar
from compiler_service.automata.dfa import shortest_matches
from compiler_service.automata.spelling import as_utf8
from compiler_service.frontends.regex.lower import regex_dfa
from compiler_service.rules.builder import Builder
from compiler_service.rules.mutable_rule import START
from guiderail_shared.grammar.rules import Special
from guiderail_shared.parser import earley
from shared import AmbiguityError, Matcher, Snapshot, SnapshotError, Vocabulary
from tests.support.matching import BYTES, accepts, allowed, assert_language, one_by_one, takes, vocabulary_of, walk

TEXTS = ["".join(chars) for size in range(6) for chars in itertools.product("ab", repeat=size)]
# Each terminal, with what Lark's lexer would have taken into it if that came next.
TERMINALS = {"A": ("a", None), "B": ("b", None), "RUN": ("a+", "a"), "PAIRS": ("b(ab)*", "ab")}


def automaton(source):
    return as_utf8(regex_dfa(source))


def lower(productions):
    builder = Builder()
    rules = {name: builder.rule() for name in productions}
    symbols = {name: rule.call for name, rule in rules.items()} | {
        name: builder.lexeme(automaton(source), followed_by=limit and regex_dfa(f"(?s)(?!{limit}).*"))
        for name, (source, limit) in TERMINALS.items()
    }
    for name, alternatives in productions.items():
        end = rules[name].node(final=True)
        for alternative in alternatives:
            rules[name].path(START, *map(symbols.get, alternative), to=end)
    return Snapshot.from_bytes(builder.build().to_bytes())


def lark_oracle(productions):
    rules = [f"{name}: {' | '.join(map(' '.join, alternatives))}" for name, alternatives in productions.items()]
    terminals = [f"{name}: /{source}/" for name, (source, _) in TERMINALS.items()]
    oracle = lark.Lark("\n".join(rules + terminals), ambiguity="forest")

    def parses(text):
        try:
            oracle.parse(text)
        except lark.UnexpectedInput:
            return False
        return True

    return parses


@pytest.mark.parametrize("seed", range(5))
def test_random_grammars_agree_with_lark_and_have_no_dead_ends(seed):
    random, vocabulary, names = Random(seed), vocabulary_of(TEXTS), ["start", "x", "y"]
    for _ in range(25):
        productions = {
            name: sorted({tuple(random.choices([*names, *TERMINALS], k=random.randrange(4))) for _ in range(3)})
            for name in names
        }
        parses = lark_oracle(productions)
        try:
            snapshot = lower(productions)
        except GrammarError:
            assert not any(map(parses, TEXTS)), productions
            continue
        assert [text for text in TEXTS if accepts(snapshot, text) != parses(text)] == [], productions

        def check(matcher, text, tokens):
            assert tokens == one_by_one(matcher, vocabulary)

        text = walk(snapshot, vocabulary, random, check, limit=6)
        assert text is None or parses(text)


def test_a_follow_limit_removes_the_prefixes_that_it_dooms():
    assert_language(lower({"start": [("B", "RUN", "A"), ("B", "B")]}), ["bb"], vocabulary_of(TEXTS))
    with pytest.raises(GrammarError, match="no text matches"):
        lower({"start": [("RUN", "RUN")]})


def test_a_counted_rule_takes_only_paths_that_can_meet_its_count():
    builder = Builder()
    rule = builder.rule()
    rule.least, rule.most = 3, 5
    rule.finals.add(START)
    rule.edge(rule.edge(START, builder.literal(b"a"), ticks=True), builder.literal(b"b"), START, ticks=True)
    assert_language(builder.build(), ["abab"], vocabulary_of(TEXTS))


def test_free_text_then_a_special_token_then_a_grammar_compiled_apart():
    vocabulary = Vocabulary([*BYTES.tokens, b"", b"</x>", b'>{"'], [256], {"<call>": 257, "</x>": 258})
    builder = Builder()
    rule = builder.rule()
    thought = builder.lexeme(as_utf8(shortest_matches(regex_dfa("(?s).*</x>"))))
    tool = builder.include(compile_grammar({"const": {"a": 1}}, whitespace="compact"))
    end, called = rule.node(final=True), rule.edge(START, thought)
    rule.path(called, tool, to=end)
    rule.path(called, Special("<call>"), tool, Special("</x>"), to=end)
    snapshot = Snapshot.from_bytes(builder.build().to_bytes())
    matcher = Matcher(snapshot, vocabulary)
    assert takes(matcher, *b"hm</x", 259, *b'a":1}', 256)
    assert not takes(matcher, *b"hm</x>more")
    for token in (*b"hm", 258, 257, *b'{"a":1}', 258):
        assert allowed(matcher) == one_by_one(matcher, vocabulary)
        assert not matcher.is_complete
        matcher.accept(token)
    assert matcher.is_finished
    with pytest.raises(SnapshotError, match=re.escape("no added token </x>")):
        Matcher(snapshot, BYTES)


def test_runaway_ambiguity_is_an_error_and_not_a_stall(monkeypatch):
    monkeypatch.setattr(earley, "MAX_POSITIONS", 60)
    with pytest.raises(AmbiguityError):
        accepts(lower({"start": [("start", "start"), ("A",)]}), "a" * 100)
