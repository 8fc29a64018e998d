"""The input of one forward pass: rows from many requests, packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from shared.jit import Ints


class Span(NamedTuple):
    """One request's rows. `slots` are those of its whole context, which ends with `tokens`."""

    tokens: Sequence[int]
    slots: Ints
    wanted: Sequence[int]  # Which of the rows need logits.


@dataclass(frozen=True)
class Batch:
    tokens: Ints
    positions: Ints
    slots: Ints  # Where each row's key and value go.
    context: Ints  # The slots of every span, end to end.
    starts: Ints  # Where each row's span begins in `context`.
    wanted: Ints  # The rows that need logits.

    @classmethod
    def pack(cls, spans: Sequence[Span]) -> Self:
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
        return cls(_ints(tokens), _ints(positions), slots, context, _ints(starts), _ints(wanted))


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
