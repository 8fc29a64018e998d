"""An Earley parser that steps from one lexeme's end to the next.

An item's origin is not an offset in the text, but an interned `RuleOrigin`: the positions to return to when its rule
ends. Equal situations are therefore the same objects across array items and across requests, and each step is computed
once. With `list: "(" item ("," item)* ")"` and `item: "x" | list`:

    text     row   its items (lexeme, rule, origin)
             0     "(" list A                  A is the outermost origin: when `list` ends, the text may end
    (        1     "x" item B,  "(" list B     B returns from `item` into the list of A, and from `list` into `item`
    (x       2     "," list A,  ")" list A
    (x,      3     "x" item B,  "(" list B     The callers are those of row 1, so the origin is B again
    (x,x     2     The same item has ended as before, so its row is looked up
    (x,x)    4     No items, and the row is complete

Nothing here is ever changed, so forgetting the tables costs time and never correctness: a matcher's own items keep
alive all that they need. Positions and threads are plain tuples, since making them is most of what a cold step costs.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from guiderail_shared.grammar.rules import Edge, Lexeme, Rule, RuleCall, Special
from guiderail_shared.parser.distinct import Bans, bans

MAX_POSITIONS = 50_000  # Parses alive at one point of the text.
_BYTES_PER_ENTRY = 400


class AmbiguityError(RuntimeError):
    """The text so far has too many parses to follow."""


class Tally(NamedTuple):
    """What one run of a rule remembers outside its graph: its count, the marks taken, and the distinct texts read."""

    ticks: int = 0
    marks: frozenset[int] = frozenset()
    texts: frozenset[bytes] = frozenset()


# A point in one run of a rule: the rule, the node, the origin and the tally. The origin is None if the run began in the
# row or origin that holds the position.
RulePosition = tuple[int, int, "RuleOrigin | None", Tally]


@dataclass(eq=False, slots=True)
class RuleOrigin:
    """The positions to return to, for each rule that began at one point of the text.

    The outermost origin has no callers.
    """

    callers: dict[int, list[RulePosition]]


@dataclass(eq=False, slots=True)
class EarleyItem:
    """A lexeme that may be read next, and the position in a rule that it leads to."""

    lexeme: Lexeme
    position: RulePosition
    bans: Bans | None
    first_bytes: int


# An item that is being read, with its automaton's state, its length, and its text if that is needed.
Thread = tuple[EarleyItem, int, int, bytes]
Ending = tuple[EarleyItem, bytes]  # An item that has been read, and its text if that is to be remembered.


@dataclass(eq=False, slots=True)
class EarleyRow:
    """An Earley set: all that may come next at the end of a lexeme."""

    threads: tuple[Thread, ...] = ()
    specials: tuple[tuple[str, RulePosition], ...] = ()
    complete: bool = False


_FRESH = Tally()
_OUTERMOST = RuleOrigin({})


class Parser:
    """Computes the rows of one grammar, and caches them. `size` estimates the bytes of its tables."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.size = 0
        self.rules = rules
        self._origins: dict[object, RuleOrigin] = {}
        self._threads: dict[tuple[Lexeme | Special, RulePosition], Thread] = {}
        self._rows: dict[tuple[EarleyItem | Ending, ...], EarleyRow] = {}

    def start(self) -> EarleyRow:
        return self.row([(0, 0, _OUTERMOST, _FRESH)])

    def after(self, endings: Collection[Ending]) -> EarleyRow:
        """Return the row that follows when these items end at the same byte.

        Taking them together is what merges ambiguous parses.
        """
        key = tuple([(item, text) if text else item for item, text in endings])
        row = self._rows.get(key)
        if row is None:
            seeds = [_with_text(item.position, text) if text else item.position for item, text in endings]
            row = self._rows[key] = self.row(seeds)
        return row

    def after_any_text(self, items: tuple[EarleyItem, ...]) -> EarleyRow:
        """Return the row that follows these items, as `after` does, but remember no distinct lexeme's text."""
        row = self._rows.get(items)
        if row is None:
            row = self._rows[items] = self.row([item.position for item in items])
        return row

    def row(self, seeds: list[RulePosition]) -> EarleyRow:
        """Build the row of all that can be read next from these positions. Raises `AmbiguityError`."""
        callers, reads, complete = _closure(self.rules, seeds)
        here = self._intern_origin(callers) if callers else None
        threads, known = [], self._threads
        specials: tuple[tuple[str, RulePosition], ...] = ()
        for read in reads:
            symbol, position = read
            if position[2] is None:
                position = position[0], position[1], here, position[3]
                read = symbol, position
            if thread := known.get(read):
                threads.append(thread)
            elif isinstance(symbol, Lexeme):
                banned = None if symbol.taken is None else bans(symbol, position[3].texts)
                thread = known[read] = EarleyItem(symbol, position, banned, symbol.automaton.first_bytes), 0, 0, b""
                threads.append(thread)
            else:
                specials += ((symbol.name, position),)
        self.size += _BYTES_PER_ENTRY * (1 + len(reads) + len(callers)) + 120 * len(seeds[0][3].texts)
        return EarleyRow(tuple(threads), specials, complete)

    def _intern_origin(self, callers: dict[int, list[RulePosition]]) -> RuleOrigin:
        key = frozenset([(rule, position) for rule, positions in callers.items() for position in positions])
        return self._origins.setdefault(key, RuleOrigin(callers))


def _with_text(position: RulePosition, text: bytes) -> RulePosition:
    ticks, marks, texts = position[3]
    return *position[:3], Tally(ticks, marks, texts | {text})


def _closure(
    rules: tuple[Rule, ...], pending: list[RulePosition]
) -> tuple[dict[int, list[RulePosition]], Collection[tuple[Lexeme | Special, RulePosition]], bool]:
    """Follow all that reads no text, as Earley's predictor and completer do.

    Return the calls made, the symbols to read next, and whether the text may end.
    """
    callers: dict[int, list[RulePosition]] = {}
    reads: dict[tuple[Lexeme | Special, RulePosition], None] = {}
    nullable: set[int] = set()
    complete = False
    visited: set[RulePosition] = set()
    for position in pending:
        if position in visited:
            continue
        visited.add(position)
        if len(pending) > MAX_POSITIONS:
            raise AmbiguityError(f"the text has more than {MAX_POSITIONS} partial parses")
        index, node, origin, tally = position
        rule = rules[index]
        if node in rule.finals and (rule.count is None or tally.ticks >= rule.count.least):
            if origin is None:
                nullable.add(index)
                pending += callers[index]
            elif origin.callers:
                pending += [(caller, to, begun or origin, kept) for caller, to, begun, kept in origin.callers[index]]
            else:
                complete = True
        is_free = rule.is_plain and not tally.texts
        for edge in rule.edges[node]:
            taken = tally if is_free else _tally_after(rule, edge, tally)
            if taken is None:
                continue
            symbol, onward = edge[0], (index, edge[1], origin, taken)
            if symbol is None:
                pending.append(onward)
            elif isinstance(symbol, RuleCall):
                callers.setdefault(symbol.rule, []).append(onward)
                pending.append((symbol.rule, 0, None, _FRESH))
                if symbol.rule in nullable:
                    pending.append(onward)
            else:
                reads[symbol, onward] = None
    return callers, reads, complete


def _tally_after(rule: Rule, edge: Edge, tally: Tally) -> Tally | None:
    """Return the tally after an edge, or None if the rule could not be finished that way."""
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
            tally = Tally(rule.count.increment(tally.ticks), tally.marks, tally.texts)
        if not rule.count.admits(tally.ticks, target):
            return None
    if target in rule.exhaustible and not any(_tally_after(rule, onward, tally) for onward in rule.edges[target]):
        return None
    return tally
