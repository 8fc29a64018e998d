"""A lexeme's deterministic automaton over bytes, held in one flat array and named by the hash of its content.

State 0 starts. Every state leads to an accepting one, so a text is a viable prefix exactly when it has a state. A
state's arcs are byte ranges in rising order.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np

from guiderail_shared.jit import Ints, kernel

ACCEPTS = 1
TICKS = 2  # Entering the state counts one towards the lexeme's length.
DEAD = -1

Arc = tuple[int, int, int]  # lowest byte, highest byte, target


class Automaton:
    """A DFA over bytes. Its array holds the counts of states and arcs, then the five columns of `columns`.

    `of` gives one object for each content, so automata are compared by identity.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.words: Ints = np.frombuffer(data, np.int32)
        if not _well_formed(self.words):
            raise ValueError("an automaton is malformed")
        self.digest = hashlib.sha256(data).digest()
        # Indexing a memoryview yields plain ints, several times faster than indexing an array.
        self.flags, self._starts, self._lows, self._highs, self._targets = (
            column.data for column in columns(self.words)
        )
        # Whether one byte leads to each state, as in a set of literals.
        self.is_tree = len(self._targets) < len(self.flags) and self._lows == self._highs
        self._next_bytes: dict[int, int] = {}
        self.first_bytes = self.next_bytes(0)

    @staticmethod
    def of(data: bytes) -> "Automaton":
        """Return the automaton with this content, sharing the one that is already in memory if there is one."""
        return _IN_MEMORY.get(data) or _IN_MEMORY.setdefault(data, Automaton(data))

    @classmethod
    def from_arcs(cls, arcs: Sequence[Sequence[Arc]], flags: Sequence[int]) -> "Automaton":
        flat = [arc for row in arcs for arc in row]
        words = [len(arcs), len(flat), *flags, 0, *accumulate(map(len, arcs))]
        for column in zip(*flat, strict=True):
            words += column
        return cls.of(np.array(words, np.int32).tobytes())

    def __len__(self) -> int:
        return len(self.flags)

    def step(self, state: int, byte: int) -> int:
        """Return the state after a byte, or `DEAD`."""
        end = self._starts[state + 1]
        arc = bisect_left(self._highs, byte, self._starts[state], end)
        return self._targets[arc] if arc < end and self._lows[arc] <= byte else DEAD

    def continues(self, state: int) -> bool:
        """Tell whether any arc leaves the state."""
        return self._starts[state] < self._starts[state + 1]

    def arcs(self, state: int) -> Iterator[Arc]:
        start, end = self._starts[state], self._starts[state + 1]
        return zip(self._lows[start:end], self._highs[start:end], self._targets[start:end], strict=True)

    def next_bytes(self, state: int) -> int:
        """Return the bytes that can be read in a state, as a bit set."""
        bits = self._next_bytes.get(state)
        if bits is None:
            bits = self._next_bytes[state] = sum([(2 << high) - (1 << low) for low, high, _ in self.arcs(state)])
        return bits

    def ends_with(self, state: int, byte: int) -> bool:
        """Tell whether a byte has an arc of its own, after which nothing more can be read."""
        end = self._starts[state + 1]
        arc = bisect_left(self._highs, byte, self._starts[state], end)
        return arc < end and self._lows[arc] == self._highs[arc] == byte and not self.continues(self._targets[arc])

    def forced(self, state: int, most: int) -> bytes:
        """Return up to `most` bytes that must be read next, as far as the first choice or accepting state."""
        starts, lows, highs, text = self._starts, self._lows, self._highs, bytearray()
        while len(text) < most and (arc := starts[state]) + 1 == starts[state + 1] and lows[arc] == highs[arc]:
            text.append(lows[arc])
            state = self._targets[arc]
            if self.flags[state] & ACCEPTS:
                break
        return bytes(text)

    @cached_property
    def is_endless(self) -> bool:
        """Whether every state that has an arc can reach a cycle. If one cannot, another leads only to dead stops."""
        stops = {state for state in range(len(self)) if not self.continues(state)}
        return all(state in stops or any(arc[2] not in stops for arc in self.arcs(state)) for state in range(len(self)))


_IN_MEMORY: WeakValueDictionary[bytes, Automaton] = WeakValueDictionary()


@kernel()
def columns(words: Ints) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Split an automaton's array into its five columns.

    Per state, they hold its flags and where its arcs start. Per arc, its lowest byte, highest byte and target.
    """
    states, arcs = words[0], words[1]
    lows = 3 + 2 * states
    highs, targets = lows + arcs, lows + 2 * arcs
    return words[2 : 2 + states], words[2 + states : lows], words[lows:highs], words[highs:targets], words[targets:]


@kernel()
def _well_formed(words: Ints) -> bool:
    if len(words) < 2 or words[0] < 1 or words[1] < 0 or len(words) != 3 + 2 * words[0] + 3 * words[1]:
        return False
    flags, starts, lows, highs, targets = columns(words)
    if starts[0] != 0 or starts[-1] != len(lows) or (starts[1:] < starts[:-1]).any():
        return False
    for state in range(len(flags)):
        previous = -1
        for arc in range(starts[state], starts[state + 1]):
            if not (previous < lows[arc] <= highs[arc] < 256 and 0 <= targets[arc] < len(flags)):
                return False
            previous = highs[arc]
    return True
