"""Gathers the guesses at one token, from the context, forced text and habits, and scores them once it is known."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decode_service.config import Capacity
from decode_service.engine.arrays import Record, Records, mix, record_type
from decode_service.engine.seats import PLAIN, Seats
from decode_service.engine.speculation.habits import (
    Guess,
    Habit,
    Trials,
    entry_of,
    learn_habit,
    learn_odds,
    odds_of,
    situations,
    table_of,
)
from decode_service.engine.speculation.prompt_lookup import (
    LENGTHS,
    NO_MATCH,
    Ending,
    LookupTables,
    index_text,
    lookup_tables,
    match,
)
from decode_service.engine.structured.transitions import Transitions, allows, masking, use_masks
from guiderail_shared.jit import inline_kernel
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.tokens.vocabulary import Vocabulary

_MOST_GUESSES = len(LENGTHS) + 4  # Besides the matches, forced text gives one and habits three.
_LOOKUP, _TAIL, _HABIT = range(1, 4)
_HOT = 0.5  # Above this temperature, guesses have odds of their own.


class Sources(NamedTuple):
    """All that guesses are made from."""

    lookup: LookupTables
    habits: Records
    trials: Records
    is_stop: NDArray[np.bool_]  # By token.
    guesses: Records  # Room for those at one token.


def empty_sources(vocabulary: Vocabulary, capacity: Capacity) -> Sources:
    """Make the sources of an engine that has learned nothing yet."""
    lookup = lookup_tables(vocabulary, GrammarCache.of(vocabulary).masks.trie, capacity)
    is_stop = np.isin(np.arange(len(vocabulary)), list(vocabulary.stop_tokens))
    return Sources(lookup, table_of(Habit), table_of(Trials), is_stop, np.zeros(_MOST_GUESSES, record_type(Guess)))


@inline_kernel
def best_guess(
    sources: Sources, table: Transitions, seat: Record, node: int, ending: Ending, previous: int
) -> tuple[int, float]:
    """Return the likeliest token after a text that has this ending, and its odds. They are 0 if there is no guess."""
    best, best_odds = 0, 0.0
    for number in range(_gather(sources, table, seat, node, ending, previous)):
        odds = odds_of(sources.trials, sources.guesses[number])
        if odds > best_odds:
            best, best_odds = sources.guesses[number].token, odds
    return best, best_odds


@inline_kernel
def learn(sources: Sources, table: Transitions, seats: Seats, index: int, written: int) -> None:
    """Score every guess at a seat's next token against the one that is written, and remember that."""
    seat: Record = seats.records[index]
    node, previous = masking(table.nodes, seat, seat.node), seats.tokens[index, seat.decided - 1]
    if node != PLAIN and not use_masks(table, node):
        return
    ending = index_text(sources.lookup, seats, index)
    for number in range(_gather(sources, table, seat, node, ending, previous)):
        learn_odds(sources.trials, sources.guesses[number], written)
    if node != PLAIN:
        for situation in situations(seat, table.nodes[node], previous):
            learn_habit(sources.habits, situation, written)


@inline_kernel
def _gather(sources: Sources, table: Transitions, seat: Record, node: int, ending: Ending, previous: int) -> int:
    """Fill `sources.guesses` with those that a loaded node allows, and count them."""
    setting = mix(seat.salt, 2 * (node == PLAIN) + (seat.temperature > _HOT))
    places = (previous, previous, previous) if node == PLAIN else situations(seat, table.nodes[node], previous)
    count, longer, rank = 0, NO_MATCH, 0
    for level in range(len(LENGTHS) - 1, -1, -1):
        found = match(sources.lookup, seat, ending, level)
        if found != NO_MATCH and found != longer:
            kind = mix(mix(setting, _LOOKUP), rank << 8 | level << 1 | found & 1)
            count = _add(sources.guesses, count, table, node, found >> 1, kind, mix(kind, places[-1]))
            longer, rank = found, rank + 1
    if node == PLAIN:
        return count
    tail = table.nodes[node].tail
    if tail >= 0:
        kind = mix(setting, _TAIL)
        count = _add(sources.guesses, count, table, node, tail, kind, mix(kind, places[-1]))
    for level, place in enumerate(places):
        habit = entry_of(sources.habits, place)
        if habit.key == place:
            kind = mix(mix(setting, _HABIT), habit.streak << 8 | level)
            count = _add(sources.guesses, count, table, node, habit.token, kind, mix(setting, place))
    return count


@inline_kernel
def _add(guesses: Records, count: int, table: Transitions, node: int, token: int, kind: int, context: int) -> int:
    if node != PLAIN and not allows(table, node, token):
        return count
    guess: Record = guesses[count]
    guess.token, guess.kind, guess.context = token, kind, context
    return count + 1
