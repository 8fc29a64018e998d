"""Tells from the parser alone that the item of a set can still be finished with many different values.

Most items have a string or a number ahead that has more values than the set has items. Then there is a way out whatever
the earlier items are, and no search is needed. Each figure is a lower bound, and 0 is always a right one.
"""

import re
from collections import Counter
from functools import lru_cache

from guiderail_shared.grammar.rules import Lexeme
from guiderail_shared.parser.distinct import Point, steps
from guiderail_shared.parser.earley import EarleyItem, Parser, Thread

_PLENTY = 1 << 19  # More items than a reply can hold.
_SPELLINGS = 32  # At most so many of the counted prefixes lead to one value, as `1.2` and `12.` may.
_COUNTED = frozenset(range(0x21, 0x7F)).difference(b'"\\eE')  # No layout, escape or exponent: those only respell.
_NUMBER_BYTES = frozenset(b"-.0123456789")
_NUMBER_STEPS, _STRING_STEPS = 9, 64  # With 6 digits that are read already, 9 more still give different floats.
_LATE_IN_NUMBER = re.compile(rb"([0-9.]{7}|[0-9][eE][-+0-9]*)\Z")
_LOOKAHEAD = 200  # Lexemes.


class ValueCounter:
    """Gives a lower bound on the values with which the item being read can be finished."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._later: dict[EarleyItem, int] = {}

    def at(self, threads: tuple[Thread, ...], text: bytes) -> int:
        """Return the bound for these threads.

        `text` has just been read, and holds all of any number that is being read.
        """
        values = [self._after(item) for item, *_ in threads]
        if not _LATE_IN_NUMBER.search(text):
            values += (_within(item, (state, length)) for item, state, length, _ in threads)
        return max(values, default=0)

    def _after(self, first: EarleyItem) -> int:
        if first not in self._later:
            self._later[first] = self._search(first)
        return self._later[first]

    def _search(self, first: EarleyItem) -> int:
        """Find the most values of any lexeme that can follow, up to the next punctuation of a set."""
        most, pending, seen = 0, [first], {first}
        for count, item in enumerate(pending):
            if most == _PLENTY or count == _LOOKAHEAD:
                break
            for following, *_ in () if item.bans else self._parser.after_any_text((item,)).threads:
                if following not in seen and not self._parser.rules[following.position[0]].is_set:
                    seen.add(following)
                    pending.append(following)
                    most = max(most, _within(following, (0, 0)))
        return most


def _within(item: EarleyItem, point: Point) -> int:
    lexeme = item.lexeme
    return 0 if lexeme.multiples or (item.bans and not lexeme.is_endless) else _values(lexeme, point)


@lru_cache(maxsize=4096)
def _values(lexeme: Lexeme, start: Point) -> int:
    """Bound a lexeme's values from below, by counting its prefixes of each length.

    Those that end in 0 are left out, since a fraction is the same without it.
    """
    most, level = 0, Counter({start: 1})
    may_be_number = any(byte in _NUMBER_BYTES for byte, _ in steps(lexeme, start))
    for _ in range(_NUMBER_STEPS if may_be_number else _STRING_STEPS):
        following, prefixes = Counter[Point](), 0
        for point, count in level.items():
            for byte, onward in steps(lexeme, point):
                if byte in _COUNTED:
                    following[onward] += count
                    prefixes += count * (byte != ord("0"))
        most, level = max(most, prefixes // _SPELLINGS), following
        if most >= _PLENTY:
            return _PLENTY
    return most
