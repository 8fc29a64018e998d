"""An Earley parser that steps from one lexeme's end to the next.

Items name their origin by an interned frame, not by position. Equal situations are therefore the same objects across
array items and across requests, and each step is computed once. Nothing here is ever changed, so forgetting the tables
costs time and never correctness: a matcher's own items keep alive all that they need.

Places and threads are plain tuples, since making them is most of what a cold step costs.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from guiderail_shared.grammar.rules import Edge, Lexeme, Rule, RuleCall, Special
from guiderail_shared.parser.distinct import Bans, bans

MAX_PLACES = 50_000  # Parses alive at one point of the text.
_BYTES_PER_ENTRY = 400


class AmbiguityError(RuntimeError):
    """The text so far has too many parses to follow."""


class Tally(NamedTuple):
    """What one run of a rule remembers outside its graph."""

    ticks: int = 0
    marks: frozenset[int] = frozenset()
    texts: frozenset[bytes] = frozenset()


# A point in one run of a rule: the rule, the node, the origin and the tally. The origin is None if the run began in the
# row or frame that holds the place.
RulePosition = tuple[int, int, "RuleOrigin | None", Tally]


@dataclass(eq=False, slots=True)
class RuleOrigin:
    """Where to go on when a rule that began at some point of the text ends. The outermost frame has no callers."""

    callers: dict[int, list[RulePosition]]


@dataclass(eq=False, slots=True)
class EarleyItem:
    """A lexeme that may be read next, and the place it leads to."""

    lexeme: Lexeme
    place: RulePosition
    bans: Bans | None
    first_bytes: int


Thread = tuple[
    EarleyItem, int, int, bytes
]  # An item being read: its automaton's state, its length, its text if needed.
Ending = tuple[EarleyItem, bytes]  # An item that has been read, and its text if that is to be remembered.


@dataclass(eq=False, slots=True)
class EarleyRow:
    """All that may come next at the end of a lexeme."""

    threads: tuple[Thread, ...] = ()
    specials: tuple[tuple[str, RulePosition], ...] = ()
    complete: bool = False


_FRESH = Tally()
_OUTERMOST = RuleOrigin({})


class Parser:
    """The tables of one grammar. `size` estimates their bytes."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.size = 0
        self.rules = rules
        self._frames: dict[object, RuleOrigin] = {}
        self._threads: dict[tuple[Lexeme | Special, RulePosition], Thread] = {}
        self._rows: dict[tuple[EarleyItem | Ending, ...], EarleyRow] = {}

    def start(self) -> EarleyRow:
        return self.row([(0, 0, _OUTERMOST, _FRESH)])

    def after(self, endings: Collection[Ending]) -> EarleyRow:
        """The row once these items end at the same byte. Taking them together is what merges ambiguous parses."""
        key = tuple([(item, text) if text else item for item, text in endings])
        row = self._rows.get(key)
        if row is None:
            seeds = [_with_text(item.place, text) if text else item.place for item, text in endings]
            row = self._rows[key] = self.row(seeds)
        return row

    def after_any_text(self, items: tuple[EarleyItem, ...]) -> EarleyRow:
        """The same, with no text remembered."""
        row = self._rows.get(items)
        if row is None:
            row = self._rows[items] = self.row([item.place for item in items])
        return row

    def row(self, seeds: list[RulePosition]) -> EarleyRow:
        callers, reads, complete = _close(self.rules, seeds)
        here = self._frame(callers) if callers else None
        threads, known = [], self._threads
        specials: tuple[tuple[str, RulePosition], ...] = ()
        for read in reads:
            symbol, place = read
            if place[2] is None:
                place = place[0], place[1], here, place[3]
                read = symbol, place
            if thread := known.get(read):
                threads.append(thread)
            elif isinstance(symbol, Lexeme):
                banned = None if symbol.taken is None else bans(symbol, place[3].texts)
                thread = known[read] = EarleyItem(symbol, place, banned, symbol.automaton.first_bytes), 0, 0, b""
                threads.append(thread)
            else:
                specials += ((symbol.name, place),)
        self.size += _BYTES_PER_ENTRY * (1 + len(reads) + len(callers)) + 120 * len(seeds[0][3].texts)
        return EarleyRow(tuple(threads), specials, complete)

    def _frame(self, callers: dict[int, list[RulePosition]]) -> RuleOrigin:
        key = frozenset([(rule, place) for rule, places in callers.items() for place in places])
        return self._frames.setdefault(key, RuleOrigin(callers))


def _with_text(place: RulePosition, text: bytes) -> RulePosition:
    ticks, marks, texts = place[3]
    return *place[:3], Tally(ticks, marks, texts | {text})


def _close(
    rules: tuple[Rule, ...], pending: list[RulePosition]
) -> tuple[dict[int, list[RulePosition]], Collection[tuple[Lexeme | Special, RulePosition]], bool]:
    """Follow all that reads no text. Gives the calls made, the symbols to read next, and whether the text may end."""
    callers: dict[int, list[RulePosition]] = {}
    reads: dict[tuple[Lexeme | Special, RulePosition], None] = {}
    matched_nothing: set[int] = set()
    complete = False
    visited: set[RulePosition] = set()
    for place in pending:
        if place in visited:
            continue
        visited.add(place)
        if len(pending) > MAX_PLACES:
            raise AmbiguityError(f"the text has more than {MAX_PLACES} partial parses")
        index, node, origin, tally = place
        rule = rules[index]
        if node in rule.finals and (rule.count is None or tally.ticks >= rule.count.least):
            if origin is None:
                matched_nothing.add(index)
                pending += callers[index]
            elif origin.callers:
                pending += [(caller, to, begun or origin, kept) for caller, to, begun, kept in origin.callers[index]]
            else:
                complete = True
        is_free = rule.is_plain and not tally.texts
        for edge in rule.edges[node]:
            taken = tally if is_free else _take(rule, edge, tally)
            if taken is None:
                continue
            symbol, onward = edge[0], (index, edge[1], origin, taken)
            if symbol is None:
                pending.append(onward)
            elif isinstance(symbol, RuleCall):
                callers.setdefault(symbol.rule, []).append(onward)
                pending.append((symbol.rule, 0, None, _FRESH))
                if symbol.rule in matched_nothing:
                    pending.append(onward)
            else:
                reads[symbol, onward] = None
    return callers, reads, complete


def _take(rule: Rule, edge: Edge, tally: Tally) -> Tally | None:
    """The tally after an edge, or None if the rule could not be finished that way."""
    symbol, target, ticks, mark, closes = edge
    if mark:
        if mark in tally.marks:
            return None
        tally = Tally(tally.ticks, tally.marks | {mark}, tally.texts)
    if closes and not rule.required <= tally.marks:
        return None
    if (
        tally.texts
        and isinstance(symbol, Lexeme)
        and symbol.taken is not None
        and b"" in bans(symbol, tally.texts).kinds
    ):
        return None
    if rule.count is not None:
        if ticks:
            tally = Tally(rule.count.bump(tally.ticks), tally.marks, tally.texts)
        if not rule.count.admits(tally.ticks, target):
            return None
    if target in rule.exhaustible and not any(_take(rule, onward, tally) for onward in rule.edges[target]):
        return None
    return tally
