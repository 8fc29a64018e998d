"""Works out what a distinct lexeme can still read, once some of its texts have been used."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from guiderail_shared.grammar.automaton import ACCEPTS, DEAD, TICKS
from guiderail_shared.grammar.rules import Lexeme

Point = tuple[int, int]  # A state of the automaton, and a length.

USED, SPENT = 1, 2


class Bans(NamedTuple):
    """The texts that a distinct lexeme must avoid.

    It cannot end with a USED text, nor go through a SPENT prefix, which only used texts complete.
    """

    kinds: dict[bytes, int]
    packed: bytes  # For kernels: each kind as one byte, then the text's length as four, then the text.


@lru_cache(maxsize=1024)
def bans(lexeme: Lexeme, earlier: frozenset[bytes]) -> Bans:
    """Return the bans on a lexeme, given the texts that were read `earlier` in the same run of its rule."""
    kinds = dict.fromkeys(earlier.union(lexeme.taken or ()), USED)
    if not lexeme.is_endless:
        kinds |= dict.fromkeys(_spent(lexeme, set(kinds)), SPENT)
    return Bans(
        kinds, b"".join([bytes([kind]) + len(text).to_bytes(4, "little") + text for text, kind in kinds.items()])
    )


@lru_cache(maxsize=1024)
def has_texts(lexemes: tuple[Lexeme, ...], count: int) -> bool:
    """Tell whether these lexemes can read `count` different texts between them."""
    taken = frozenset().union(*(lexeme.taken or () for lexeme in lexemes))
    level = {b"": [(lexeme, (0, 0)) for lexeme in lexemes if lexeme.length is None or lexeme.length.admits(0, 0)]}
    while level and count > 0:
        following = defaultdict(list)
        for text, readers in level.items():
            count -= text not in taken and any(ends(lexeme, point) for lexeme, point in readers)
            for lexeme, point in readers:
                for byte, onward in steps(lexeme, point):
                    following[text + bytes([byte])].append((lexeme, onward))
            if len(following) >= count + len(taken):  # Each of these prefixes leads to a text of its own.
                return True
        level = following
    return count <= 0


def _spent(lexeme: Lexeme, used: set[bytes]) -> set[bytes]:
    """Find the prefixes that only used texts complete."""
    points = {b"": (0, 0)}
    for text in used:
        for end, byte in enumerate(text):
            if (onward := _step(lexeme, points[text[:end]], byte)) is None:
                break
            points[text[: end + 1]] = onward
    spent: set[bytes] = set()
    for prefix in sorted(points, key=len, reverse=True):
        is_fresh = ends(lexeme, points[prefix]) and prefix not in used
        if not is_fresh and all(prefix + bytes([byte]) in spent for byte, _ in steps(lexeme, points[prefix])):
            spent.add(prefix)
    return spent


def steps(lexeme: Lexeme, point: Point) -> Iterator[tuple[int, Point]]:
    """Yield each byte that the lexeme can read at a point, with the point that it leads to."""
    for low, high, _ in lexeme.automaton.arcs(point[0]):
        if onward := _step(lexeme, point, low):
            yield from ((byte, onward) for byte in range(low, high + 1))


def _step(lexeme: Lexeme, point: Point, byte: int) -> Point | None:
    state = lexeme.automaton.step(point[0], byte)
    if state == DEAD:
        return None
    length = point[1] + bool(lexeme.automaton.flags[state] & TICKS)
    return (state, length) if lexeme.length is None or lexeme.length.admits(length, state) else None


def ends(lexeme: Lexeme, point: Point) -> bool:
    """Tell whether the lexeme can end at a point. Bans are not consulted."""
    return bool(lexeme.automaton.flags[point[0]] & ACCEPTS) and (
        lexeme.length is None or point[1] >= lexeme.length.least
    )
