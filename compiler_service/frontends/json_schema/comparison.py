"""Keeps the texts of numbers that lie within bounds, by comparing them with each bound digit by digit.

A comparison is dropped as soon as its outcome is certain, so few states are ever built. With `maximum: 250`:

    text   the comparison
    2      one digit read, and equal so far
    26     two digits read, and greater. It holds if the whole part ends here
    260    three digits read, and greater. It fails if the whole part ends here
    2600   failed, whatever follows
    26.    holds, whatever follows
"""

from collections.abc import Iterator, Sequence

from compiler_service import limits
from compiler_service.automata import charset, dfa
from compiler_service.automata.dfa import Dfa
from compiler_service.frontends.json_schema.shapes import Floor

_ALPHABET = "+-.0123456789Ee"
_CLASSES = tuple(map(charset.of, _ALPHABET))
ANY_NUMBER = Dfa(_CLASSES, (dict.fromkeys(range(len(_ALPHABET)), 0),), frozenset({0}))  # Malformed ones too.

# The sign of `sign * number`, whether its point is read, its digits in this part, and their order to the bound's.
_Undecided = tuple[int, bool, int, int]
_Progress = _Undecided | bool
_State = tuple[int, tuple[_Progress, ...]]


class Comparison:
    """Follows a well-formed number, to tell whether `sign * number` clears a floor. An exponent is not weighed."""

    def __init__(self, floor: Floor, sign: int) -> None:
        whole, _, fraction = format(floor.value.copy_abs(), "f").partition(".")
        self._whole, self._fraction = whole, fraction.rstrip("0")
        limits.NUMBER_DIGITS.check(len(self._whole) + len(self._fraction))
        self._floor_sign, self._exclusive = (floor.value > 0) - (floor.value < 0), floor.exclusive
        self.start: _Progress = sign, False, 0, 0

    def after(self, at: _Progress, char: str) -> _Progress:
        """Read one more character. The result is True or False once the outcome is certain."""
        if isinstance(at, bool):
            return at
        sign, is_fraction, digits, order = at
        if char.isdigit():
            if sign == -self._floor_sign:
                return sign > 0
            bound = self._fraction if is_fraction else self._whole
            theirs = bound[digits : digits + 1] or "0"
            order = order or (char > theirs) - (char < theirs)
            if is_fraction:
                return self._outcome(sign, order) if order else (sign, True, min(digits + 1, len(bound)), 0)
            return self._outcome(sign, 1) if digits == len(bound) else (sign, False, digits + 1, order)
        if char == "-":
            return -sign, is_fraction, digits, order
        if char == "." and not self._order_so_far(at):
            return sign, True, 0, 0
        return self.holds(at)

    def holds(self, at: _Progress) -> bool:
        """Tell whether the number clears the floor if it ends here."""
        if isinstance(at, bool):
            return at
        sign, is_fraction, digits, _ = at
        return self._outcome(sign, self._order_so_far(at) or -(digits * is_fraction < len(self._fraction)))

    def _order_so_far(self, at: _Undecided) -> int:
        """Compare the digits that have been read with as many of the bound's, taking the whole part to have ended."""
        _, is_fraction, digits, order = at
        return -1 if not is_fraction and digits < len(self._whole) else order

    def _outcome(self, sign: int, order: int) -> bool:
        return sign * order > 0 or (order == 0 and not self._exclusive)


def within(texts: Dfa, comparisons: Sequence[Comparison]) -> Dfa:
    """Return the automaton of those numbers among `texts` for which every comparison holds."""
    if not comparisons:
        return texts
    letters = [
        (index, char, theirs)
        for index, char in enumerate(_ALPHABET)
        for theirs, chars in enumerate(texts.classes)
        for low, high in chars
        if low <= ord(char) <= high
    ]

    def moves(at: _State) -> Iterator[tuple[int, _State]]:
        targets, pairs = texts.moves[at[0]], list(zip(comparisons, at[1], strict=True))
        for index, char, theirs in letters:
            if theirs in targets and False not in (onward := [one.after(part, char) for one, part in pairs]):
                yield index, (targets[theirs], tuple(onward))

    def accepts(at: _State) -> bool:
        return at[0] in texts.finals and all(map(Comparison.holds, comparisons, at[1]))

    return dfa.build(_CLASSES, (0, tuple(one.start for one in comparisons)), moves, accepts)
