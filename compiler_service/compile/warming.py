"""Computes ahead of time what would be slow for a decoder: the widest masks, and what closing a reply needs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from string import ascii_lowercase
from weakref import WeakKeyDictionary

import numpy as np

from compiler_service import limits
from compiler_service.automata.graph import reachable
from compiler_service.errors import GrammarError, refusing_ambiguity
from guiderail_shared.closing.closer import Closer
from guiderail_shared.closing.estimates import Estimates, rule_costs
from guiderail_shared.grammar.automaton import TICKS, Automaton, columns
from guiderail_shared.grammar.rules import Lexeme, RuleCall, Special
from guiderail_shared.grammar.snapshot import Situation, Snapshot, WarmMask
from guiderail_shared.masks.reach import ReachCache
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.parser.earley import Parser, RuleOrigin, Tally
from guiderail_shared.tokens.token_sets import lacking, plainest
from guiderail_shared.tokens.vocabulary import Vocabulary
from guiderail_shared.unique_items.sets import ParseState

LIGHT = 4  # Masks for a grammar that may be used once.
DEEP = 64  # Masks for a registered one.
_SEARCH = 1_000  # States to look through for each mask.
_LONGEST_SHORTEST = 32_768  # Tokens. A grammar whose shortest text is far longer is served only with on_budget: cut.
_LOWERCASE = sum(1 << letter for letter in ascii_lowercase.encode())
_WORDY_STATES = WeakKeyDictionary[Automaton, frozenset[int]]()


@refusing_ambiguity()
def for_serving(snapshot: Snapshot, vocabulary: Vocabulary, masks: int) -> Snapshot:
    """Add what a decoder needs to a snapshot: up to `masks` warm masks, its rules' costs, and its shortest reply."""
    snapshot, costs = warm(snapshot, vocabulary, masks), rule_costs(snapshot.rules)
    parser = Parser(snapshot.rules)
    closer, row = Closer(parser, costs, vocabulary, GrammarCache.of(vocabulary).pieces), parser.start()
    return replace(snapshot, costs=costs, shortest=closer.tokens(ParseState(row.threads, row), _LONGEST_SHORTEST))


@refusing_ambiguity()
def warm(snapshot: Snapshot, vocabulary: Vocabulary, count: int) -> Snapshot:
    """Return the snapshot with up to `count` masks of free text computed, those nearest to the start of a lexeme."""
    _check_tokens(snapshot, vocabulary)
    cache = GrammarCache.of(vocabulary)
    reaches = cache.masks.reaches
    wide: dict[Situation, WarmMask] = {}
    for lexeme, length, situation in islice(_situations(snapshot, reaches), count * _SEARCH):
        if situation not in wide and situation[1] in _wordy_states(lexeme.automaton):
            reach = reaches.reach(lexeme, situation[1], length, reaches.root)
            exits = reach.exits.nodes if reach.exits else np.zeros(0, np.int32)
            wide[situation] = WarmMask(situation, reaches.bits(reach), exits)
            cache.count_miss()
            if len(wide) == count:
                break
    return replace(snapshot, warm={**snapshot.warm, vocabulary.fingerprint: tuple(wide.values())})


def _check_tokens(snapshot: Snapshot, vocabulary: Vocabulary) -> None:
    """Check that the tokens which a grammar names exist, and that a stop token comes only where the text may end."""
    names = snapshot.special_names
    limits.TOKEN_SETS.check(len(names - vocabulary.named.keys()))
    if missing := lacking(vocabulary, names):
        raise GrammarError(f"the model's tokenizer {missing}")
    if not (stops := {Special(name) for name in names if plainest(vocabulary, name) in vocabulary.stop_tokens}):
        return
    estimates, root_origin = Estimates(snapshot.rules, rule_costs(snapshot.rules)), RuleOrigin({})
    uses = [
        (index, edge.symbol, estimates.to_end((index, edge.target, root_origin, Tally(ticks=1))) > 0)
        for index, rule in enumerate(snapshot.rules)
        for edges in rule.edges
        for edge in edges
        if isinstance(edge.symbol, RuleCall) or edge.symbol in stops
    ]
    calls = [(index, symbol.rule, goes_on) for index, symbol, goes_on in uses if isinstance(symbol, RuleCall)]
    inner = reachable((callee for _, callee, goes_on in calls if goes_on), (call[:2] for call in calls))
    for index, symbol, goes_on in uses:
        if isinstance(symbol, Special) and (goes_on or index in inner):
            raise GrammarError(f"the token {symbol.name} ends this model's reply, but the grammar needs text after it")


def _situations(snapshot: Snapshot, reaches: ReachCache) -> Iterator[tuple[Lexeme, int, Situation]]:
    """Yield what ASCII text without escapes leads to, breadth first, in the lexemes that read words somewhere."""
    lexemes = (symbol for symbol in snapshot.symbols if isinstance(symbol, Lexeme))
    pending = deque((lexeme, 0, 0) for lexeme in lexemes if _wordy_states(lexeme.automaton))
    seen = set()
    while pending:
        lexeme, state, length = pending.popleft()
        situation = reaches.situation(lexeme, state, length)
        if situation not in seen and (lexeme.length is None or lexeme.length.admits(length, state)):
            seen.add(situation)
            yield lexeme, length, situation
            for low, high, target in lexeme.automaton.arcs(state):
                if low < 0x80 and not low == high == ord("\\"):
                    pending.append((lexeme, target, length + bool(lexeme.automaton.flags[target] & TICKS)))


def _wordy_states(automaton: Automaton) -> frozenset[int]:
    """Return the states that can read every lowercase letter. Literals are taken to have none."""
    if automaton.is_tree:
        return frozenset()
    if automaton not in _WORDY_STATES:
        _, starts, lows, highs, _ = columns(automaton.words)
        arcs = ((lows <= ord("a")) & (highs >= ord("a"))).nonzero()[0]
        states = (starts.searchsorted(arcs, "right") - 1).tolist()
        _WORDY_STATES[automaton] = frozenset(one for one in states if not _LOWERCASE & ~automaton.next_bytes(one))
    return _WORDY_STATES[automaton]
