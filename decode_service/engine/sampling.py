"""States how to sample a step's rows before their logits exist, and holds what comes of it.

The order is: log-probabilities, penalties and bias, the grammar's mask, temperature and the cut-offs, and last the
redirect of a banned sample. Randomness is a function of seed, choice and position alone, so batching, preemption and
drafts cannot change a reply.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from decode_service.engine.arrays import Records, record_type
from decode_service.engine.seats import PLAIN
from guiderail_shared.jit import Floats, Ints

NO_MASK = -1
NOT_SAMPLED = -2  # In place of the token of a row that an executor has skipped.
GREEDY = (0, 0, 1, 0, 0)  # As a row of `SamplingBatch.settings`.


class SamplingRow(NamedTuple):
    """The record of a wanted row. The rows of one seat are adjacent, in the order of their positions."""

    seat: int = 0
    position: int = 0  # Of the token that its logits are for.
    is_sampled: bool = False  # If not, nothing needs its logits after all.
    is_forced: bool = False  # If so, only the log-probability of the expected token is needed.
    expected: int = -1  # The token that stands at its position. Unless that is forced, it is a guess.
    node: int = PLAIN
    allowed: int = NO_MASK  # The row in the mask pool of the tokens that need no redirect.
    needs_wish: bool = False  # Whether the likeliest token under no mask is needed.
    alternatives: int = -1  # How many of the likeliest tokens to report. -1 asks for no log-probabilities.
    goes_on: bool = False  # Whether `min_tokens` keeps the reply from stopping here.


class Penalties(NamedTuple):
    """The penalties of some rows. They are worked out from the tokens themselves, so the host keeps no counts."""

    history: Ints  # The tokens of all seats, end to end.
    changed: Ints  # The indexes there that these rows read, and that no earlier step has given as they are now.
    rows: Ints
    spans: Ints  # For each row, where in `history` its prompt starts, its reply starts, and its own position is.
    strengths: Floats  # For each row, its repetition, presence and frequency penalty.

    def of(self, row: int) -> Self | None:
        """Return those of one row, as the first of a batch of its own."""
        own = self.rows == row
        rows = np.zeros(1, np.int32)
        return self._replace(rows=rows, spans=self.spans[own], strengths=self.strengths[own]) if own.any() else None


class Biases(NamedTuple):
    """Offsets to add to single logits, of which none is named twice."""

    rows: Ints
    tokens: Ints
    offsets: Floats

    def of(self, row: int) -> Self | None:
        """Return those of one row, as the first of a batch of its own."""
        own = self.rows == row
        return type(self)(self.rows[own] - row, self.tokens[own], self.offsets[own]) if own.any() else None


class SamplingBatch(NamedTuple):
    """All that it takes to pick a token from each wanted row of a step."""

    rows: Records
    masks: Ints  # For each row, two rows of the mask pool or `NO_MASK`: what to sample under, and the value's endings.
    settings: Floats  # For each row, its temperature, top_k (0 for all), top_p, min_p, and a random number in [0, 1).
    penalties: Penalties | None = None
    biases: Biases | None = None

    @classmethod
    def greedy(cls, count: int, alternatives: int = -1) -> Self:
        """Ask for the likeliest token of so many rows."""
        rows = np.array([SamplingRow(is_sampled=True, alternatives=alternatives)] * count, record_type(SamplingRow))
        return cls(rows, np.full((count, 2), NO_MASK, np.int32), np.array([GREEDY] * count, np.float32))


class Scores(NamedTuple):
    """What one row reports of the model's probabilities."""

    logprobs: Mapping[int, float] = {}  # Of the sample and the expected token.
    alternatives: tuple[tuple[int, float], ...] = ()
    rank: int | None = None  # Of the expected token.


class Samples(NamedTuple):
    """What sampling gave for a step."""

    # As `[3, row]`: the sample, which is negative if no token can follow; the likeliest ending; and the wish. The last
    # two mean something only where the row asked for them.
    tokens: Ints
    scores: Mapping[int, Scores] = {}  # By row.
