"""The subset construction, with lookarounds, for the two questions that are asked of a regex.

Which texts match at all? And which match does a backtracking engine return? For the second, threads stay in the order
in which it would try them. A thread that has passed a lookahead carries that automaton's state as a debt.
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

Debts = frozenset[tuple[Dfa, int]]
Thread = tuple[int, Debts]

_NO_DEBTS: Debts = frozenset()


class _Past(NamedTuple):
    """The state of each lookbehind, and the characters read, counted only as far as a guard cares."""

    behinds: tuple[int | None, ...]
    length: int


class _Subset(NamedTuple):
    threads: tuple[Thread, ...]
    past: _Past


def any_match(nfa: Nfa, final: int, *, at_start: bool = True) -> Dfa:
    """The texts that lead to `final`. Without `at_start`, other text has come before."""
    machine = _Machine(nfa, {final}, ordered=False)
    return dfa.build(machine.classes, machine.start(at_start), machine.moves, lambda at: machine.winner(at) == final)


def first_match(nfa: Nfa, end: int) -> list[tuple[Dfa, Dfa]]:
    """Pairs of a language and what may follow it: on the two joined, `re.match` returns exactly the first part."""
    final, earlier, chosen = nfa.state(), nfa.sink(), nfa.sink()
    nfa.skip(end, final)
    nfa.read(final, charset.EVERYTHING, earlier)
    machine = _Machine(nfa, {final, earlier, chosen}, ordered=True)
    start, moves = machine.start(at_start=True), cache(machine.moves)
    groups: dict[object, tuple[set[_Subset], Dfa]] = {}
    for subset in explore(start, moves, limits.DFA_STATES)[0]:
        threads = tuple((chosen if state == final else state, debts) for state, debts in subset.threads)
        if threads != subset.threads:
            rest = dfa.build(
                machine.classes, _Subset(threads, subset.past), moves, lambda at: machine.winner(at) == chosen
            )
            if rest.finals:
                groups.setdefault((str(rest.moves), rest.finals), (set(), rest))[0].add(subset)
    limits.LEXEME_PARTS.check(len(groups))
    return [(dfa.build(machine.classes, start, moves, ends.__contains__), rest) for ends, rest in groups.values()]


class _Machine:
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
        return self._close(((0, _NO_DEBTS),), _Past((0,) * len(self._behinds), 0 if at_start else self._horizon))

    def moves(self, subset: _Subset) -> list[tuple[int, _Subset]]:
        targets = defaultdict(list)
        for state, debts in subset.threads:
            if read := self._nfa.reads[state]:
                for index in self._classes_in[read[0]]:
                    if (left := self._pay(debts, index) if debts else debts) is not None:
                        targets[index].append((read[1], left))
        limits.spend(sum(map(len, targets.values())) // 4)
        return [(index, self._close(tuple(to), self._later(subset.past, index))) for index, to in targets.items()]

    def winner(self, subset: _Subset) -> int | None:
        """The first final state whose debts are paid if the text ends here."""
        for state, debts in subset.threads:
            if state in self._finals and all(at in helper.finals for helper, at in debts):
                return state
        return None

    def _step(self, helper: Dfa, state: int | None, index: int) -> int | None:
        return None if state is None else helper.moves[state].get(self._their_class.get((helper, index), -1))

    def _pay(self, debts: Debts, index: int) -> Debts | None:
        left = []
        for helper, state in debts:
            if (following := self._step(helper, state, index)) is None:
                return None
            if following != helper.certain:
                left.append((helper, following))
        return frozenset(left)

    def _later(self, past: _Past, index: int) -> _Past:
        if not self._behinds and past.length:
            return past
        states = (self._step(guard.dfa, at, index) for guard, at in zip(self._behinds, past.behinds, strict=True))
        return _Past(tuple(states), min(past.length + 1, self._horizon))

    def _closure(self, threads: tuple[Thread, ...], past: _Past) -> _Subset:
        reads, skips = self._nfa.reads, self._nfa.skips
        seen: set[Thread] = set()
        kept: list[Thread] = []
        pending = list(threads)[::-1]
        while pending:
            state, debts = thread = pending.pop()
            if thread in seen:
                continue
            seen.add(thread)
            if reads[state] or state in self._finals:
                kept.append(thread)
                if state in self._finals and reads[state] and not debts:
                    # This match stands whatever follows. Only a thread that would be tried first still matters.
                    kept = kept if self._ordered else [thread]
                    break
            for guard, target in reversed(skips[state]):
                if (owed := debts if guard is None else self._pass(guard, debts, past)) is not None:
                    pending.append((target, owed))
        limits.spend(len(seen))
        if not self._ordered:
            kept.sort(key=lambda thread: (thread[0], hash(thread[1])))
        return _Subset(tuple(kept), past)

    def _pass(self, guard: Guard, debts: Debts, past: _Past) -> Debts | None:
        if isinstance(guard, Ahead):
            helper = guard.elsewhere if past.length else guard.at_start
            return debts if helper.certain == 0 else debts | {(helper, 0)}
        if self._ordered and past.length < (guard.width if isinstance(guard, Behind) else 1):
            raise GrammarError("the regex looks at the text before its own match, which cannot be enforced")
        if isinstance(guard, Behind):
            return debts if past.behinds[self._behinds.index(guard)] in guard.dfa.finals else None
        return None if past.length else debts
