"""The input of one forward pass: rows from many requests, packed end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from shared.jit import Ints


class Span(NamedTuple):
    """One request's rows. `slots` are those of its whole context, which ends with `tokens`."""

    tokens: Sequence[int]
    slots: Ints
    wanted: Sequence[int]  # Which of the rows need logits.
    narrow: Mapping[int, Ints] = {}  # Of those rows, some need the logits of only these tokens.


@dataclass(frozen=True)
class Batch:
    tokens: Ints
    positions: Ints
    slots: Ints  # Where each row's key and value go.
    context: Ints  # The slots of every span, end to end.
    starts: Ints  # Where each row's span begins in `context`.
    wanted: Ints  # The rows that need logits.
    narrow: dict[int, Ints]  # By index into `wanted`. The other logits of such a row may be anything.

    @classmethod
    def pack(cls, spans: Sequence[Span]) -> Self:
        tokens: list[int] = []
        positions: list[int] = []
        starts: list[int] = []
        wanted: list[int] = []
        narrow: dict[int, Ints] = {}
        start = 0
        for span in spans:
            narrow |= {
                index: span.narrow[row] for index, row in enumerate(span.wanted, len(wanted)) if row in span.narrow
            }
            wanted += (len(tokens) + row for row in span.wanted)
            tokens += span.tokens
            positions += range(len(span.slots) - len(span.tokens), len(span.slots))
            starts += [start] * len(span.tokens)
            start += len(span.slots)
        context = np.concatenate([span.slots for span in spans])
        slots = context[np.add(starts, positions)]
        return cls(_ints(tokens), _ints(positions), slots, context, _ints(starts), _ints(wanted), narrow)


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
