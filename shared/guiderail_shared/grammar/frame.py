"""A small graph that joins grammars which were compiled apart, such as the arguments of each tool in a request."""

from enum import StrEnum, auto
from typing import NamedTuple

from guiderail_shared.grammar.source import FrozenModel


class Reads(StrEnum):
    """What a step reads, given its value."""

    TEXT = auto()
    TOKEN = auto()  # The added token of that name.
    PART = auto()  # The grammar with that snapshot key.
    QUOTED = auto()  # The same, escaped as the inside of a JSON string.
    UNTIL = auto()  # Any text up to and including the value's first occurrence.
    WITHOUT = auto()  # Any text in which the value does not occur. An empty value rules nothing out.
    UNLIKE = auto()  # Any text that does not start with the value.
    MATCH = auto()  # Any text that matches the value, which is a regex.
    UNMATCHED = auto()  # Any text of which no start does.
    # The value of these three is a JSON list of texts.
    RAW = auto()  # A tool's name, its grammar's snapshot key, and a closing tag which that grammar must not spell.
    WITHOUT_ANY = auto()  # Any text in which none of them occurs.
    UNTIL_FIRST = auto()  # Any text up to and including the first occurrence of any, if that is the first one listed.


class Step(NamedTuple):
    """An edge of a frame, from one node to another."""

    source: int
    reads: Reads
    value: str
    target: int


class Frame(FrozenModel):
    """A graph of steps, in which node 0 starts.

    `apart` pairs a part with a text that it must not be able to start with.
    """

    steps: tuple[Step, ...]
    finals: tuple[int, ...]
    apart: tuple[tuple[str, str], ...] = ()
