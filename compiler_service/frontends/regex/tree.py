"""Defines a regex's syntax tree. Groups and flags are gone from it, and each class is a set of characters."""

from collections.abc import Iterator
from dataclasses import dataclass

from compiler_service.automata import charset
from compiler_service.automata.charset import CharSet
from compiler_service.automata.dfa import Dfa
from guiderail_shared.grammar.bounds import UNBOUNDED


@dataclass(frozen=True, eq=False)
class Chars:
    members: CharSet


@dataclass(frozen=True, eq=False)
class Branch:
    options: tuple["Nodes", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    body: "Nodes"
    least: int = 0
    most: int = UNBOUNDED
    is_lazy: bool = False


@dataclass(frozen=True, eq=False)
class Lookaround:
    body: "Nodes"
    is_ahead: bool
    is_negated: bool


@dataclass(frozen=True, eq=False)
class EmbeddedDfa:
    """A node that matches the texts of an automaton, such as the complement of another regex."""

    texts: Dfa


class Start:
    """An anchor at the start of the text."""


@dataclass(frozen=True, eq=False)
class End:
    """An anchor at the end of the text."""

    or_last_break: bool  # Whether it also holds before a line break that ends the text.


Assertion = Lookaround | Start | End
Node = Chars | Branch | Repeat | EmbeddedDfa | Assertion
Nodes = tuple[Node, ...]  # One after the other.

ANYTHING = Repeat((Chars(charset.EVERYTHING),))


def width(nodes: Nodes) -> tuple[int, int]:
    """Return the fewest and the most characters in a match."""
    least = most = 0
    for node in nodes:
        match node:
            case Chars():
                least, most = least + 1, most + 1
            case Branch(options):
                lows, highs = zip(*map(width, options), strict=True)
                least, most = least + min(lows), most + max(highs)
            case Repeat(body):
                low, high = width(body)
                least, most = least + low * node.least, most + high * node.most
            case EmbeddedDfa(texts):
                least, most = least + texts.shortest, UNBOUNDED
    return least, min(most, UNBOUNDED)


def is_fixed(nodes: Nodes) -> bool:
    """Tell whether all matches have one length."""
    least, most = width(nodes)
    return least == most < UNBOUNDED


def descendants(nodes: Nodes) -> Iterator[Node]:
    """Yield these nodes and all that they hold."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, Branch):
            pending += (inner for option in node.options for inner in option)
        elif isinstance(node, Repeat | Lookaround):
            pending += node.body


def has_assertion(nodes: Nodes) -> bool:
    return any(isinstance(node, Assertion) for node in descendants(nodes))
