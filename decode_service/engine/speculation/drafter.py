"""Guesses a sequence's next tokens, for one pass to check. A guess stands only if it equals the sample.

A right guess saves the sequence a step, and so its share of what a step costs however few rows it has. A wrong one
wastes its rows. Guessing goes on for as long as that pays, by odds that are learned from the traffic. Every guess is
scored against the sample, also those that were not run, so backing off never stops the learning.

Say that a step's fixed cost equals that of 40 rows, and a row with logits costs 1.3. A sequence that is alone saves 40
with a right guess, so it guesses at odds above 3%. One of 32 saves 1.25, and needs odds above 51%.
"""

import logging
from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from decode_service.engine.sequence import Sequence
from decode_service.engine.speculation.habits import Guess, Habits, Odds
from decode_service.engine.speculation.prompt_lookup import PromptLookup
from guiderail_shared.closing.closer import PostponedError
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.matcher.states import GrammarState
from guiderail_shared.tokens.vocabulary import Vocabulary

_MOST_TOKENS = 48
_LOGIT_ROWS = 0.3  # What a row's logits cost, in rows.
_log = logging.getLogger(__name__)


class DraftPosition(NamedTuple):
    """A point in a draft at which the model is sampled, and the guesses at what it will write there."""

    guesses: tuple[Guess, ...] = ()
    situations: tuple[int, ...] = ()  # Under which the token that comes there is remembered.


class Draft(NamedTuple):
    """Guessed and forced tokens to run after a sequence's own. `positions[n]` lies before `tokens[n]`.

    A forced token has no position before it, since it needs no logits.
    """

    tokens: list[int]
    positions: dict[int, DraftPosition]

    def cut(self, length: int) -> "Draft":
        """Keep the first `length` tokens."""
        return Draft(
            self.tokens[:length], {offset: known for offset, known in self.positions.items() if offset <= length}
        )

    def after_first(self) -> "Draft":
        """Drop the first token. What is left starts with a position, for whichever token comes in its place."""
        return Draft(
            self.tokens[1:],
            {0: DraftPosition()} | {offset - 1: known for offset, known in self.positions.items() if offset},
        )


class Drafter:
    """Proposes drafts, and learns from what the model then writes.

    `free_rows` is the fixed cost of a step, in rows. With 0, nothing is guessed.
    """

    def __init__(self, vocabulary: Vocabulary, free_rows: float, counts: Counter[str]) -> None:
        self._odds, self._habits = Odds(), Habits()
        self._vocabulary, self._free_rows, self._counts = vocabulary, free_rows, counts
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()
        self._failures = 0

    def propose(self, sequence: Sequence, neighbours: int) -> Draft:
        """Guess how a sequence goes on. `neighbours` share the step, it among them. A failure costs only speed."""
        try:
            return self._propose(sequence, neighbours)
        except PostponedError:
            pass
        except Exception:
            self._report_failure()
        return Draft([], {0: DraftPosition()})

    def learn(self, position: DraftPosition, written: int) -> None:
        """Score a position's guesses against the token that was written there, and remember that token."""
        try:
            self._odds.learn(position.guesses, written)
            self._habits.learn(position.situations, written)
        except Exception:
            self._report_failure()

    def _report_failure(self) -> None:
        self._counts["draft_errors"] += 1
        self._failures += 1
        if self._failures.bit_count() == 1:  # A fault that recurs at every step must not flood the log.
            _log.exception("drafting has failed (%d in all), which costs speed but changes no reply", self._failures)

    def _propose(self, sequence: Sequence, neighbours: int) -> Draft:
        reply = sequence.reply
        due = [token.id for token in reply.due]
        draft = Draft(due, {len(due): DraftPosition()})
        if self._free_rows and not reply.finish and len(due) < _MOST_TOKENS:
            lookup = self._lookup(sequence)
            try:
                lookup.extend(due)
                self._guess_on(draft, sequence, lookup, self._free_rows / neighbours)
            finally:
                lookup.truncate(len(sequence.tokens))
        if sequence.is_scored:
            positions = {
                offset: draft.positions.get(offset, DraftPosition()) for offset in range(len(draft.tokens) + 1)
            }
            draft = Draft(draft.tokens, positions).cut(min(len(draft.tokens) - bool(reply.finish), _MOST_TOKENS))
        return draft

    def _guess_on(self, draft: Draft, sequence: Sequence, lookup: PromptLookup, saving: float) -> None:
        """Extend a draft with the likeliest guess, and what that forces, while the expected `saving` is worth it."""
        reply, chance = sequence.reply, 1.0
        state, room = reply.state if reply.is_masked(reply.state) else None, min(reply.room, _MOST_TOKENS)
        while True:
            previous = (draft.tokens or sequence.tokens)[-1]
            position = draft.positions[len(draft.tokens)] = self._position(sequence, state, lookup, previous)
            if not position.guesses:
                return
            odds, best = max((self._odds.of(guess), guess.token) for guess in position.guesses)
            run, chance = [best], chance * odds
            if chance * saving < (1 - chance) * (1 + _LOGIT_ROWS) or best in self._vocabulary.stop_tokens:
                return
            if reply.grammar and state and (state := reply.grammar.after(state, run)):
                run += reply.grammar.jump(state, best).tokens
                state = reply.grammar.after(state, run[1:])
            room -= len(run)
            if room <= 0 or (state and state.is_finished) or chance * saving < (1 - chance) * (len(run) + _LOGIT_ROWS):
                return
            draft.tokens.extend(run)
            lookup.extend(run)
            self._counts["guesses"] += 1

    def _position(
        self, sequence: Sequence, state: GrammarState | None, lookup: PromptLookup, previous: int
    ) -> DraftPosition:
        """Gather the guesses at one token: from forced text, the model's habits, and the context."""
        request, grammar = sequence.request, sequence.reply.grammar
        setting = hash((request.cache_salt, state is None, request.sampling.temperature > 0.5))
        kinds = [(match.token, hash((setting, *match[1:], "lookup"))) for match in lookup.matches()]
        if not (grammar and state and request.snapshot):
            return DraftPosition(tuple(Guess(token, kind, hash((kind, previous))) for token, kind in kinds))
        kinds += ((token, setting) for token in grammar.jump(state, previous).tail[:1])
        situations = self._habits.situations(request.cache_salt, request.snapshot.key, state, previous)
        guesses = [Guess(token, kind, hash((kind, situations[-1]))) for token, kind in kinds]
        guesses += self._habits.guesses(situations, setting)
        return DraftPosition(tuple(guess for guess in guesses if grammar.allows(state, guess.token)), situations)

    def _lookup(self, sequence: Sequence) -> PromptLookup:
        """Bring a sequence's index of its own text up to date."""
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = PromptLookup(
                self._vocabulary.tokens, GrammarCache.of(self._vocabulary).masks.trie
            )
        lookup.extend(sequence.tokens[len(lookup) :])
        return lookup
