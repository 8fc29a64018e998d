"""An Earley parser that steps from one lexeme's end to the next.

Items name their origin by an interned frame, not by position. Equal situations are therefore the same objects across
array items and across requests, and each step is computed once. Nothing here is ever changed, so forgetting the tables
costs time and never correctness: a matcher's own items keep alive all that they need.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from shared.grammar import Call, Edge, Lexeme, Rule, Special

MAX_PLACES = 50_000  # Parses alive at one point of the text.
_BYTES_PER_ENTRY = 400


class AmbiguityError(RuntimeError):
    """The text so far has too many parses to follow."""


class Tally(NamedTuple):
    """What one run of a rule remembers outside its graph."""

    ticks: int = 0
    marks: frozenset[int] = frozenset()
    texts: frozenset[bytes] = frozenset()


class Place(NamedTuple):
    """A point in one run of a rule. The origin is None if the run began in the row or frame that holds the place."""

    rule: int
    node: int
    origin: "Frame | None"
    tally: Tally


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """Where to go on when a rule that began at some point of the text ends. The outermost frame has no callers."""

    rules: tuple[Rule, ...]
    callers: dict[int, list[Place]]


@dataclass(frozen=True, eq=False, slots=True)
class Item:
    """A lexeme that may be read next, and the place it leads to."""

    lexeme: Lexeme
    place: Place


Thread = tuple[
    Item, int, int, bytes
]  # An item being read: its automaton's state, its length, and its text if distinct.
Ending = tuple[Item, bytes]  # An item that has been read, and its text if that is to be remembered.


@dataclass(frozen=True, eq=False, slots=True)
class Row:
    """All that may come next at the end of a lexeme."""

    threads: tuple[Thread, ...] = ()
    specials: tuple[tuple[str, Place], ...] = ()
    complete: bool = False


_FRESH = Tally()


class Parser:
    """The tables are shared by all grammars. `size` estimates their bytes."""

    def __init__(self) -> None:
        self.size = 0
        self._frames: dict[object, Frame] = {}
        self._items: dict[tuple[Lexeme, Place], Item] = {}
        self._rows: dict[tuple[Ending, ...], Row] = {}

    def start(self, rules: tuple[Rule, ...]) -> Row:
        return self.row([Place(0, 0, Frame(rules, {}), _FRESH)])

    def after(self, endings: tuple[Ending, ...]) -> Row:
        """The row once these items end at the same byte. Taking them together is what merges ambiguous parses."""
        row = self._rows.get(endings)
        if row is None:
            row = self._rows[endings] = self.row([_remember(item.place, text) for item, text in endings])
        return row

    def row(self, seeds: list[Place]) -> Row:
        assert seeds[0].origin is not None
        rules = seeds[0].origin.rules
        callers, reads, complete = _close(rules, seeds)
        here = self._frame(rules, callers) if callers else None
        threads, specials = [], []
        for symbol, place in reads:
            if place.origin is None:
                place = Place(place.rule, place.node, here, place.tally)
            if isinstance(symbol, Special):
                specials.append((symbol.name, place))
            else:
                threads.append((self._items.setdefault((symbol, place), Item(symbol, place)), 0, 0, b""))
        self.size += _BYTES_PER_ENTRY * (1 + len(reads) + len(callers)) + 40 * len(seeds[0].tally.texts)
        return Row(tuple(threads), tuple(specials), complete)

    def _frame(self, rules: tuple[Rule, ...], callers: dict[int, list[Place]]) -> Frame:
        key = frozenset((rule, place) for rule, places in callers.items() for place in places)
        return self._frames.setdefault(key, Frame(rules, callers))


def _remember(place: Place, text: bytes) -> Place:
    return place._replace(tally=place.tally._replace(texts=place.tally.texts | {text})) if text else place


def _close(
    rules: tuple[Rule, ...], seeds: list[Place]
) -> tuple[dict[int, list[Place]], Collection[tuple[Lexeme | Special, Place]], bool]:
    """Follow all that reads no text. Gives the calls made, the symbols to read next, and whether the text may end."""
    callers: dict[int, list[Place]] = defaultdict(list)
    reads: dict[tuple[Lexeme | Special, Place], None] = {}
    matched_nothing: set[int] = set()
    complete = False
    visited: set[Place] = set()
    pending = seeds[::-1]
    while pending:
        place = pending.pop()
        if place in visited:
            continue
        visited.add(place)
        if len(visited) > MAX_PLACES:
            raise AmbiguityError(f"the text has more than {MAX_PLACES} partial parses")
        index, node, origin, tally = place
        rule = rules[index]
        if node in rule.finals and (rule.count is None or tally.ticks >= rule.count.least):
            if origin is None:
                matched_nothing.add(index)
                pending += callers[index]
            elif origin.callers:
                pending += (back if back.origin else back._replace(origin=origin) for back in origin.callers[index])
            else:
                complete = True
        for edge in rule.edges[node]:
            taken = _take(rule, edge, tally)
            if taken is None:
                continue
            symbol, onward = edge.symbol, Place(index, edge.target, origin, taken)
            if symbol is None:
                pending.append(onward)
            elif isinstance(symbol, Call):
                callers[symbol.rule].append(onward)
                pending.append(Place(symbol.rule, 0, None, _FRESH))
                if symbol.rule in matched_nothing:
                    pending.append(onward)
            else:
                reads[symbol, onward] = None
    return callers, reads, complete


def _take(rule: Rule, edge: Edge, tally: Tally) -> Tally | None:
    """The tally after an edge, or None if the rule could not be finished that way."""
    if edge.mark:
        if edge.mark in tally.marks:
            return None
        tally = tally._replace(marks=tally.marks | {edge.mark})
    if edge.closes and not rule.required <= tally.marks:
        return None
    if tally.marks and edge.target in rule.choices and rule.choices[edge.target] <= tally.marks:
        return None
    if rule.count is not None:
        if edge.ticks:
            tally = tally._replace(ticks=rule.count.bump(tally.ticks))
        if not rule.count.admits(tally.ticks, edge.target):
            return None
    return tally
