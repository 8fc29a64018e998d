"""Learns from the traffic what the model writes in each grammar state, and how often guesses hold.

Every key is a hash that includes the request's salt, so nothing learned under one salt is ever found under another.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from guiderail_shared.matcher.states import GrammarState

MOST_BYTES = 16 << 20  # For each of the two tables.
_BYTES_PER_ENTRY = 220
_SUREST = 7
_MEMORY = 0.98  # The weight of a trial, each time that another follows it.
_PRIOR_TRIALS = 2

_Value = TypeVar("_Value")


class Guess(NamedTuple):
    """A token that may come next, with two keys by which its odds are learned."""

    token: int
    kind: int  # Guesses of one kind are taken to be right about equally often,
    context: int  # and more so if they share this.


class _Table(Generic[_Value]):
    """Keeps the entries last written, in two generations. Each use of an LRU cache would cost several times more."""

    def __init__(self, most_bytes: int) -> None:
        self._most = most_bytes // _BYTES_PER_ENTRY // 2
        self._young: dict[int, _Value] = {}
        self._old: dict[int, _Value] = {}

    def get(self, key: int) -> _Value | None:
        return self._young.get(key) or self._old.get(key)

    def put(self, key: int, value: _Value) -> None:
        self._young[key] = value
        if len(self._young) >= self._most:
            self._young, self._old = {}, self._young


class Habits:
    """Remembers one token for each situation. Its streak rises when the model repeats it, and halves when not."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._streaks = _Table[tuple[int, int]](most_bytes)

    @staticmethod
    def situations(salt: str, snapshot: str, state: GrammarState, previous: int) -> tuple[int, ...]:
        """Hash a point in a reply three ways: its place after this token, its place, its lexemes after this token.

        The last is the same in every grammar. Lengths and counts are left out, so all items of a list are alike.
        """
        if state.signature is None:
            lexemes = hash(frozenset([(item.lexeme.automaton.digest, at) for item, at, *_ in state.threads]))
            state.signature = lexemes, hash(frozenset([item.position[:2] for item, *_ in state.threads]))
        here = salt, snapshot, state.signature
        return hash((here, previous)), hash(here), hash((salt, state.signature[0], previous))

    def guesses(self, situations: tuple[int, ...], setting: int) -> Iterator[Guess]:
        """Yield the token that is remembered for each situation."""
        for level, situation in enumerate(situations):
            if habit := self._streaks.get(situation):
                yield Guess(habit[0], hash((setting, level, habit[1])), hash((setting, situation)))

    def learn(self, situations: tuple[int, ...], written: int) -> None:
        for situation in situations:
            token, streak = self._streaks.get(situation) or (-1, 0)
            if token == written:
                self._streaks.put(situation, (token, min(streak + 1, _SUREST)))
            else:
                self._streaks.put(situation, (token, streak // 2) if streak else (written, 0))


class Odds:
    """Estimates the chance of a guess from the recent trials of its kind, and then from those of its context."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._trials = _Table[tuple[float, float]](most_bytes)

    def of(self, guess: Guess) -> float:
        chance = 0.5
        for key in guess[1:]:
            right, count = self._trials.get(key) or (0, 0)
            chance = (right + _PRIOR_TRIALS * chance) / (count + _PRIOR_TRIALS)
        return chance

    def learn(self, guesses: tuple[Guess, ...], written: int) -> None:
        for guess in guesses:
            for key in guess[1:]:
                right, count = self._trials.get(key) or (0, 0)
                self._trials.put(key, (_MEMORY * right + (guess.token == written), _MEMORY * count + 1))
