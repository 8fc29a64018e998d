"""Lowers a regex's tree to an automaton, by Thompson's construction and then the subset construction.

It writes every repeat out, so large ones go to `counted` first.
"""

from functools import cache, lru_cache

from compiler_service.automata import dfa
from compiler_service.automata.dfa import EMPTY_TEXT, Dfa
from compiler_service.automata.nfa import Ahead, AtStart, Behind, Guard, Nfa
from compiler_service.automata.subsets import any_match, first_match
from compiler_service.frontends.regex.reader import read_regex, refuse
from compiler_service.frontends.regex.tree import (
    ANYTHING,
    Assertion,
    Branch,
    Chars,
    EmbeddedDfa,
    End,
    Lookaround,
    Node,
    Nodes,
    Repeat,
    Start,
    descendants,
    width,
)
from guiderail_shared.grammar.bounds import UNBOUNDED

_END_OR_LAST_BREAK = dfa.one_of(frozenset({"", "\n"}))


@lru_cache(maxsize=512)
def regex_dfa(source: str) -> Dfa:
    """Return the automaton of the texts that `re.fullmatch(source, text)` accepts."""
    return full_matches(read_regex(source))


def full_matches(nodes: Nodes) -> Dfa:
    """Return the automaton of the texts that the nodes match whole."""
    lowering = _Lowering()
    return any_match(lowering.nfa, lowering.whole(nodes))


def first_matches(nodes: Nodes) -> list[tuple[Dfa, Dfa]]:
    """Return what a lexer that calls `re.match` reads, as pairs of a language and all that may follow it."""
    lowering = _Lowering(is_ordered=True)
    return first_match(lowering.nfa, lowering.sequence(nodes, 0))


class _Lowering:
    """Builds the NFA of a regex.

    Each method adds a fragment that begins at `start`, adds no way back to it, and returns the state where it ends.
    """

    def __init__(self, *, is_ordered: bool = False, within: Lookaround | None = None) -> None:
        self.nfa = Nfa()
        self._is_ordered = is_ordered
        self._within = within
        self._guard = cache(self._new_guard)

    def whole(self, nodes: Nodes) -> int:
        """Add a whole regex, from the first state.

        A last `ANYTHING` becomes a sink, where the subset construction drops other threads.
        """
        if nodes[-1:] != (ANYTHING,):
            return self.sequence(nodes, 0)
        self.nfa.skip(self.sequence(nodes[:-1], 0), end := self.nfa.sink())
        return end

    def sequence(self, nodes: Nodes, start: int) -> int:
        for node in nodes:
            start = self._node(node, start)
        return start

    def _node(self, node: Node, start: int) -> int:
        end = self.nfa.state()
        match node:
            case Chars(members):
                self.nfa.read(start, members, end)
            case Branch(options):
                for option in options:
                    self.nfa.skip(start, entry := self.nfa.state())
                    self.nfa.skip(self.sequence(option, entry), end)
            case Repeat():
                self._repeat(node, start, end)
            case EmbeddedDfa(texts):
                self.nfa.embed(start, texts, end)
            case _:
                self.nfa.skip(start, end, self._guard(node))
        return end

    def _repeat(self, repeat: Repeat, start: int, end: int) -> None:
        if self._is_ordered and repeat.most > 1 and not width(repeat.body)[0] and _has_choice(repeat.body):
            refuse("a repeated choice that can be empty")  # Python leaves such a loop at a point of its own.

        def again_or_leave(source: int, entry: int) -> None:
            for target in (end, entry) if repeat.is_lazy else (entry, end):
                self.nfa.skip(source, target)

        unbounded = repeat.most == UNBOUNDED
        for done in range(max(repeat.least, 1) if unbounded else repeat.most):
            entry = self.nfa.state()
            if done < repeat.least:
                self.nfa.skip(start, entry)
            else:
                again_or_leave(start, entry)
            start = self.sequence(repeat.body, entry)
        if unbounded:
            again_or_leave(start, entry)
        else:
            self.nfa.skip(start, end)

    def _new_guard(self, node: Assertion) -> Guard:
        has_start_anchor = any(isinstance(inner, Start) for inner in descendants((node,)))
        if has_start_anchor and self._is_ordered:
            refuse("an anchor at the start of the text")
        if isinstance(node, Start):
            return AtStart()
        if isinstance(node, End):
            if self._within and not self._within.is_ahead:
                refuse("an end anchor inside a lookbehind")
            end = _END_OR_LAST_BREAK if node.or_last_break else EMPTY_TEXT
            return Ahead(end, end)
        if self._within and not (self._within.is_ahead and node.is_ahead):
            refuse("a lookbehind or word boundary nested with another lookaround")
        first = _lookaround_dfa(node, at_start=True)
        if node.is_ahead:
            return Ahead(first, _lookaround_dfa(node, at_start=False) if has_start_anchor else first)
        return Behind(first, width(node.body)[1] if self._is_ordered else 0)


def _lookaround_dfa(look: Lookaround, *, at_start: bool) -> Dfa:
    """Return the texts, after or before a point, with which a lookaround holds there."""
    inner = _Lowering(within=look)
    end = inner.whole((*look.body, ANYTHING) if look.is_ahead else (ANYTHING, *look.body))
    matches = any_match(inner.nfa, end, at_start=at_start)
    return dfa.difference(dfa.ANY_TEXT, matches) if look.is_negated else matches


def _has_choice(nodes: Nodes) -> bool:
    return any(isinstance(node, Branch) or (isinstance(node, Repeat) and node.is_lazy) for node in descendants(nodes))
