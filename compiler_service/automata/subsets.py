"""Runs the subset construction, with lookarounds, for the two questions that are asked of a regex.

Which texts match at all? And which match does a backtracking engine return? For the second, threads stay in the order
in which it would try them. A thread that has passed a lookahead carries that automaton's state along, and dies if the
automaton rejects what follows.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata import charset, dfa
from compiler_service.automata.dfa import Dfa
from compiler_service.automata.graph import explore
from compiler_service.automata.nfa import Ahead, Behind, Guard, Nfa
from compiler_service.errors import GrammarError

Lookaheads = frozenset[tuple[Dfa, int]]
Thread = tuple[int, Lookaheads]

_NO_LOOKAHEADS: Lookaheads = frozenset()


class _History(NamedTuple):
    """What guards need of the text so far: each lookbehind's state, and its length as far as any of them counts."""

    behinds: tuple[int | None, ...]
    length: int


class _Subset(NamedTuple):
    threads: tuple[Thread, ...]
    history: _History


def any_match(nfa: Nfa, final: int, *, at_start: bool = True) -> Dfa:
    """Return the automaton of the texts that lead to `final`. Without `at_start`, other text has come before."""
    machine = _Determinizer(nfa, {final}, ordered=False)
    return dfa.build(machine.classes, machine.start(at_start), machine.moves, lambda at: machine.winner(at) == final)


def first_match(nfa: Nfa, end: int) -> list[tuple[Dfa, Dfa]]:
    """Find what `re.match` returns, as pairs of a language and what may follow it.

    On a text of the first joined to a text of the second, the match is exactly the first part.
    """
    final, earlier, chosen = nfa.state(), nfa.sink(), nfa.sink()
    nfa.skip(end, final)
    nfa.read(final, charset.EVERYTHING, earlier)
    machine = _Determinizer(nfa, {final, earlier, chosen}, ordered=True)
    start, moves = machine.start(at_start=True), cache(machine.moves)
    groups: dict[object, tuple[set[_Subset], Dfa]] = {}
    for subset in explore(start, moves, limits.DFA_STATES)[0]:
        threads = tuple((chosen if state == final else state, lookaheads) for state, lookaheads in subset.threads)
        if threads != subset.threads:
            rest = dfa.build(
                machine.classes, _Subset(threads, subset.history), moves, lambda at: machine.winner(at) == chosen
            )
            if rest.finals:
                groups.setdefault((str(rest.moves), rest.finals), (set(), rest))[0].add(subset)
    limits.LEXEME_PARTS.check(len(groups))
    return [(dfa.build(machine.classes, start, moves, ends.__contains__), rest) for ends, rest in groups.values()]


class _Determinizer:
    """Computes the deterministic moves between sets of threads. If `ordered`, threads keep their priority."""

    def __init__(self, nfa: Nfa, finals: set[int], *, ordered: bool) -> None:
        self._nfa = nfa
        self._finals = finals
        self._ordered = ordered
        self._close = cache(self._closure)
        guards = dict.fromkeys(guard for skips in nfa.skips for guard, _ in skips)
        self._behinds = [guard for guard in guards if isinstance(guard, Behind)]
        self._horizon = max((guard.width for guard in self._behinds), default=0) + 1
        helpers = [guard.dfa for guard in self._behinds] + [one for g in guards if isinstance(g, Ahead) for one in g]
        owners = [(helper, index) for helper in dict.fromkeys(helpers) for index in range(len(helper.classes))]
        classes = charset.partition([*nfa.sets, *(helper.classes[index] for helper, index in owners)])
        self.classes = list(classes.values())
        self._classes_in: dict[int, list[int]] = defaultdict(list)
        self._their_class: dict[tuple[Dfa, int], int] = {}
        for index, holders in enumerate(classes):
            for holder in holders:
                if holder < len(nfa.sets):
                    self._classes_in[holder].append(index)
                else:
                    helper, theirs = owners[holder - len(nfa.sets)]
                    self._their_class[helper, index] = theirs

    def start(self, at_start: bool) -> _Subset:
        history = _History((0,) * len(self._behinds), 0 if at_start else self._horizon)
        return self._close(((0, _NO_LOOKAHEADS),), history)

    def moves(self, subset: _Subset) -> list[tuple[int, _Subset]]:
        targets = defaultdict(list)
        for state, lookaheads in subset.threads:
            if read := self._nfa.reads[state]:
                for index in self._classes_in[read[0]]:
                    if (left := self._advance(lookaheads, index) if lookaheads else lookaheads) is not None:
                        targets[index].append((read[1], left))
        limits.spend(sum(map(len, targets.values())) // 4)
        return [
            (index, self._close(tuple(to), self._next_history(subset.history, index))) for index, to in targets.items()
        ]

    def winner(self, subset: _Subset) -> int | None:
        """Return the first final state whose lookaheads all hold if the text ends here."""
        for state, lookaheads in subset.threads:
            if state in self._finals and all(at in helper.finals for helper, at in lookaheads):
                return state
        return None

    def _step(self, helper: Dfa, state: int | None, index: int) -> int | None:
        return None if state is None else helper.moves[state].get(self._their_class.get((helper, index), -1))

    def _advance(self, lookaheads: Lookaheads, index: int) -> Lookaheads | None:
        """Feed a character class to the lookaheads. Return those still undecided, or None if one fails."""
        left = []
        for helper, state in lookaheads:
            if (following := self._step(helper, state, index)) is None:
                return None
            if following != helper.certain:
                left.append((helper, following))
        return frozenset(left)

    def _next_history(self, history: _History, index: int) -> _History:
        if not self._behinds and history.length:
            return history
        states = (self._step(guard.dfa, at, index) for guard, at in zip(self._behinds, history.behinds, strict=True))
        return _History(tuple(states), min(history.length + 1, self._horizon))

    def _closure(self, threads: tuple[Thread, ...], history: _History) -> _Subset:
        """Follow every skip whose guard may hold, in order of priority: the ε-closure."""
        reads, skips = self._nfa.reads, self._nfa.skips
        seen: set[Thread] = set()
        kept: list[Thread] = []
        pending = list(threads)[::-1]
        while pending:
            state, lookaheads = thread = pending.pop()
            if thread in seen:
                continue
            seen.add(thread)
            if reads[state] or state in self._finals:
                kept.append(thread)
                if state in self._finals and reads[state] and not lookaheads:
                    # This match stands whatever follows. Only a thread that would be tried first still matters.
                    kept = kept if self._ordered else [thread]
                    break
            for guard, target in reversed(skips[state]):
                if (after := lookaheads if guard is None else self._pass(guard, lookaheads, history)) is not None:
                    pending.append((target, after))
        limits.spend(len(seen))
        if not self._ordered:
            kept.sort(key=lambda thread: (thread[0], hash(thread[1])))
        return _Subset(tuple(kept), history)

    def _pass(self, guard: Guard, lookaheads: Lookaheads, history: _History) -> Lookaheads | None:
        """Return a thread's lookaheads once it has passed a guard, or None if the guard stops it."""
        if isinstance(guard, Ahead):
            helper = guard.elsewhere if history.length else guard.at_start
            return lookaheads if helper.certain == 0 else lookaheads | {(helper, 0)}
        if self._ordered and history.length < (guard.width if isinstance(guard, Behind) else 1):
            raise GrammarError("the regex looks at the text before its own match, which cannot be enforced")
        if isinstance(guard, Behind):
            return lookaheads if history.behinds[self._behinds.index(guard)] in guard.dfa.finals else None
        return None if history.length else lookaheads
