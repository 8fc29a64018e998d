"""Learns from the traffic what the model writes in each grammar state, and how often guesses hold.

Every key is a hash that includes the request's salt, so nothing learned under one salt is ever found under another.
Both tables are of a fixed size. A key may be in one of a few entries, and a new one replaces another at random.
"""

from typing import NamedTuple

import numpy as np

from decode_service.engine.arrays import Record, Records, lazy_zeros, mix, record_type
from guiderail_shared.jit import inline_kernel

MOST_BYTES = 16 << 20  # For each of the two tables. It is a power of two.
_WAYS = 4  # Of 16 bytes each, so they are one cache line.
_SUREST = 7
_MEMORY = 0.98  # The weight of a trial, each time that another follows it.
_PRIOR_TRIALS = 2


class Habit(NamedTuple):
    """The token remembered for one situation. Its streak rises when the model repeats it, and halves when not."""

    key: int
    token: np.int32
    streak: np.int32


class Trials(NamedTuple):
    """How often the recent guesses under one key were right."""

    key: int
    right: np.float32
    total: np.float32


class Guess(NamedTuple):
    """A token that may come next, with two keys by which its odds are learned."""

    token: int
    kind: int  # Guesses of one kind are taken to be right about equally often,
    context: int  # and more so if they share this.


def table_of(entry: type, most_bytes: int = MOST_BYTES) -> Records:
    """Make an empty table of habits or of trials."""
    return lazy_zeros((most_bytes // record_type(entry).itemsize,), record_type(entry))


@inline_kernel
def situations(seat: Record, node: Record, previous: int) -> tuple[int, int, int]:
    """Hash a point in a reply three ways: its place after this token, its place, its lexemes after this token.

    The last is the same in every grammar.
    """
    here = mix(mix(seat.grammar, node.lexemes), node.place)
    return mix(here, previous), here, mix(mix(seat.salt, node.lexemes), previous)


@inline_kernel
def entry_of(table: Records, key: int) -> Record:
    """Return the entry that has a key. If none has, return the one that it would replace."""
    first = key & len(table) - _WAYS
    for index in range(first, first + _WAYS):
        if table[index].key == key or not table[index].key:
            return table[index]
    return table[first + (key >> 40 & _WAYS - 1)]


@inline_kernel
def learn_habit(habits: Records, situation: int, written: int) -> None:
    habit = entry_of(habits, situation)
    if habit.key == situation and habit.token == written:
        habit.streak = min(habit.streak + 1, _SUREST)
    elif habit.key == situation and habit.streak:
        habit.streak //= 2
    else:
        habit.key, habit.token, habit.streak = situation, written, 0


@inline_kernel
def odds_of(trials: Records, guess: Record) -> float:
    """Estimate the chance of a guess from the recent trials of its kind, and then from those of its context."""
    chance = 0.5
    for key in (guess.kind, guess.context):
        known = entry_of(trials, key)
        if known.key == key:
            chance = (known.right + _PRIOR_TRIALS * chance) / (known.total + _PRIOR_TRIALS)
    return chance


@inline_kernel
def learn_odds(trials: Records, guess: Record, written: int) -> None:
    for key in (guess.kind, guess.context):
        known = entry_of(trials, key)
        memory = _MEMORY if known.key == key else 0
        known.key, known.right, known.total = (
            key,
            memory * known.right + (guess.token == written),
            memory * known.total + 1,
        )
