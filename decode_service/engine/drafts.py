"""Guesses a sequence's next tokens, for one pass to check. A guess stands only if it equals the sample.

A right guess saves the sequence a step, and so its share of what a step costs however few rows it has. A wrong one
wastes its rows. Guessing goes on for as long as that pays, by odds that are learned from the traffic. Every guess is
scored against the sample, also those that were not run, so backing off never stops the learning.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from decode_service.engine.lookup import Lookup
from decode_service.engine.sequence import Sequence
from shared.cache import Cache
from shared.states import State
from shared.vocabulary import Vocabulary

_MOST_TOKENS = 48
_LOGIT_ROWS = 0.3  # What a row's logits cost, in rows.
_MEMORY = 0.98  # The weight of a trial, each time that another follows it.
_PRIOR_TRIALS = 2


class Guess(NamedTuple):
    token: int
    kind: Hashable  # Guesses of one kind are taken to be right about equally often,
    previous: int  # and more so if they follow the same token.


class Place(NamedTuple):
    """Where logits are needed."""

    guesses: tuple[Guess, ...] = ()


class Draft(NamedTuple):
    """Place `n` lies before `tokens[n]`."""

    tokens: list[int]
    places: dict[int, Place]

    def cut(self, length: int) -> "Draft":
        return Draft(self.tokens[:length], {place: known for place, known in self.places.items() if place <= length})

    def after_first(self) -> "Draft":
        """It has a place at its start, which serves whatever token comes instead of the first."""
        return Draft(
            self.tokens[1:], {0: Place()} | {place - 1: known for place, known in self.places.items() if place}
        )


class Odds:
    def __init__(self) -> None:
        self._trials: LRUCache[Hashable, tuple[float, float]] = LRUCache(20_000)

    def of(self, guess: Guess) -> float:
        chance = 0.5
        for key in (guess.kind, guess[1:]):
            right, count = self._trials.get(key, (0, 0))
            chance = (right + _PRIOR_TRIALS * chance) / (count + _PRIOR_TRIALS)
        return chance

    def learn(self, guesses: tuple[Guess, ...], sample: int) -> None:
        for guess in guesses:
            for key in (guess.kind, guess[1:]):
                right, count = self._trials.get(key, (0, 0))
                self._trials[key] = _MEMORY * right + (guess.token == sample), _MEMORY * count + 1


class Drafter:
    """`free_rows` cost as much as a step of one row does. With none, nothing is guessed."""

    def __init__(self, vocabulary: Vocabulary, free_rows: float, counts: Counter[str]) -> None:
        self.odds = Odds()
        self._vocabulary, self._free_rows, self._counts = vocabulary, free_rows, counts
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, neighbours: int) -> Draft:
        """`neighbours` share the step, this sequence among them."""
        reply = sequence.reply
        due = [token.id for token in reply.due]
        draft = Draft(due, {len(due): Place()})
        if self._free_rows and not reply.finish and len(due) < _MOST_TOKENS:
            lookup = self._lookup(sequence)
            try:
                lookup.extend(due)
                self._guess_on(draft, sequence, lookup, self._free_rows / neighbours)
            finally:
                lookup.truncate(len(sequence.tokens))
        if sequence.is_scored:
            places = {place: draft.places.get(place, Place()) for place in range(len(draft.tokens) + 1)}
            draft = Draft(draft.tokens, places).cut(min(len(draft.tokens) - bool(reply.finish), _MOST_TOKENS))
        return draft

    def _guess_on(self, draft: Draft, sequence: Sequence, lookup: Lookup, saving: float) -> None:
        reply, chance = sequence.reply, 1.0
        state, room = reply.state if reply.is_masked(reply.state) else None, min(reply.room, _MOST_TOKENS)
        while True:
            previous = (draft.tokens or sequence.tokens)[-1]
            guesses = tuple(self._guesses(sequence, state, lookup, previous))
            draft.places[len(draft.tokens)] = Place(guesses)
            if not guesses:
                return
            best = max(guesses, key=self.odds.of)
            run, chance = [best.token], chance * self.odds.of(best)
            if chance * saving < (1 - chance) * (1 + _LOGIT_ROWS) or best.token in self._vocabulary.stop_tokens:
                return
            if reply.grammar and state and (state := reply.grammar.after(state, run)):
                run += reply.grammar.jump(state).tokens
                state = reply.grammar.after(state, run[1:])
            room -= len(run)
            if room <= 0 or (state and state.is_finished) or chance * saving < (1 - chance) * (len(run) + _LOGIT_ROWS):
                return
            draft.tokens.extend(run)
            lookup.extend(run)
            self._counts["guesses"] += 1

    def _guesses(self, sequence: Sequence, state: State | None, lookup: Lookup, previous: int) -> Iterator[Guess]:
        grammar, setting = sequence.reply.grammar, (state is None, sequence.request.sampling.temperature > 0.5)
        if grammar and state and (tail := grammar.jump(state).tail):
            yield Guess(tail[0], setting, previous)
            return
        for match in lookup.matches():
            if not (grammar and state) or grammar.after(state, match[:1]):
                yield Guess(match.token, (*setting, *match[1:]), previous)

    def _lookup(self, sequence: Sequence) -> Lookup:
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup(self._vocabulary.tokens, Cache.of(self._vocabulary).masks.trie)
        lookup.extend(sequence.tokens[len(lookup) :])
        return lookup
