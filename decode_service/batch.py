"""The input of one forward pass: rows from many requests, packed end to end."""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from guiderail_shared.jit import Ints

RING = 32  # How many inputs of a recurrent layer a sequence keeps, beyond its state.
NO_STATE = -1

_EMPTY: Ints = np.zeros(0, np.int32)
T = TypeVar("T")


class HostLogits(Protocol):
    """The logits of a batch's wanted rows, on the host."""

    def __getitem__(self, row: int, /) -> ArrayLike: ...


class SequenceRows(NamedTuple):
    """One sequence's rows in a batch. `slots` are those of its whole context, which ends with `tokens`."""

    tokens: Sequence[int]
    slots: Ints
    wanted: Sequence[int]  # Which of the rows need logits.


class Scan(NamedTuple, Generic[T]):
    """One sequence's way through a recurrent layer: from a state, over inputs that wait in its ring, and over its rows.

    The input of a token is kept at its position in the ring, modulo `RING`.
    """

    first: T  # Its first row,
    rows: T  # and how many it has.
    replayed: T  # How many inputs come from the ring before those,
    replayed_at: T  # and how many the scans before it replay.
    final: T  # After so many inputs, the state goes to `target`. Those of the rows that follow go to the ring.
    source: T  # The state to start from, or `NO_STATE` for zeros.
    target: T  # With `NO_STATE`, neither a state nor the ring is written.
    ring: T
    position: T  # That of its first input.


class ForwardBatch(NamedTuple):
    """The rows of one forward pass, as flat arrays. A row is one token."""

    tokens: Ints  # `~n` stands for the token that the pass before draws for its wanted row `n`.
    positions: Ints
    slots: Ints  # Where each row's key and value go.
    starts: Ints  # Where each row's sequence begins in `context`.
    context: Ints  # The page table: each sequence's slots, in the order of its tokens.
    changed: Ints  # The indexes in `context` that these rows read, and that no earlier batch has given as they are now.
    wanted: Ints  # The rows that need logits.
    adapters: Ints = _EMPTY  # Each row's adapter slot, from 1, or 0 for the base model. It is empty if all are that.
    resident: Ints = _EMPTY  # The number of the adapter that each of those slots must hold, or 0.
    scans: Ints = _EMPTY  # The fields of each sequence's `Scan`, end to end, if the model is recurrent.
    saves: Ints = _EMPTY  # For each row, the state in which a copy of the one after it is saved, or `NO_STATE`.
    narrow: Mapping[int, Ints] = {}  # By index into `wanted`: the only tokens whose logits matter.

    @classmethod
    def pack(cls, spans: Sequence[SequenceRows]) -> Self:
        """Lay the rows of several sequences end to end, with a page table of their own."""
        tokens: list[int] = []
        positions: list[int] = []
        starts: list[int] = []
        wanted: list[int] = []
        start = 0
        for span in spans:
            wanted += (len(tokens) + row for row in span.wanted)
            tokens += span.tokens
            positions += range(len(span.slots) - len(span.tokens), len(span.slots))
            starts += [start] * len(span.tokens)
            start += len(span.slots)
        context = np.concatenate([span.slots for span in spans])
        slots = context[np.add(starts, positions)]
        changed = np.arange(len(context), dtype=np.int32)
        return cls(_ints(tokens), _ints(positions), slots, _ints(starts), context, changed, _ints(wanted))

    def padded(self, rows: int) -> "ForwardBatch":
        """Fill the batch up to `rows` with rows that have no slot and no context."""
        zeros = np.zeros(rows - len(self.tokens), np.int32)
        tokens, positions = (np.concatenate([own, zeros]) for own in (self.tokens, self.positions))
        slots, starts = (np.concatenate([own, ~zeros]) for own in (self.slots, self.starts))
        adapters = np.concatenate([self.adapters, np.zeros(rows - len(self.adapters), np.int32)])
        return self._replace(tokens=tokens, positions=positions, slots=slots, starts=starts, adapters=adapters)


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
