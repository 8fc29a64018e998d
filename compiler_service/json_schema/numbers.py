"""The texts of the JSON numbers within bounds. They are compared digit by digit, as exact decimals."""

import math
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata import charset, dfa
from compiler_service.automata.dfa import Dfa
from compiler_service.json_schema.shapes import NO_FLOOR, Floor, Number
from compiler_service.regex.lower import regex_dfa

DIGITS = 20  # Before the point, and again after it: enough for any 64-bit integer and any float that has no exponent.
_ALPHABET = "0123456789.-+eE"


@lru_cache(maxsize=512)
def number_dfa(shape: Number) -> Dfa:
    floors = {sign: floor for sign, floor in ((1, shape.floor), (-1, shape.negated_floor)) if floor != NO_FLOOR}
    if not shape.integer:
        floors = {sign: _safe_for_floats(floor) for sign, floor in floors.items()}
    numbers = _within(floors, shape.integer, DIGITS)
    if not numbers.finals:  # The bounds may leave only numbers that are longer than usual.
        digits = max(len(format(floor.value, "f")) for floor in floors.values()) + 1
        numbers = _within(floors, shape.integer, max(digits, DIGITS))
    return numbers


def _safe_for_floats(floor: Floor) -> Floor:
    """A reader that parses floats would round 0.99999999999999999 to an excluded 1, so start at the next float."""
    following = math.nextafter(float(floor.value), math.inf)
    if floor.exclusive and floor.value and math.isfinite(following):
        return Floor(Decimal(repr(following)), False)
    return floor


def _within(floors: dict[int, Floor], integer: bool, digits: int) -> Dfa:
    minus = "" if 1 in floors and floors[1].value >= 0 else "-?"
    syntax = f"{minus}(0|[1-9][0-9]{{0,{digits - 1}}})"
    if not integer:
        # An exponent moves a number past any bound but zero. With two digits, it neither overflows nor underflows.
        exponent = "" if any(floor.value for floor in floors.values()) else "([eE][+-]?[0-9]{1,2})?"
        syntax += rf"(\.[0-9]{{1,{digits}}})?{exponent}"
    numbers = regex_dfa(syntax)
    for sign, floor in floors.items():
        numbers = dfa.intersection(numbers, _above(floor, sign))
    return numbers


class _Reading(NamedTuple):
    """How the magnitude of a number that is being read compares with that of a bound."""

    sign: int = 1
    part: str = "whole"
    digits: int = 0
    order: int = 0


@lru_cache(maxsize=512)
def _above(floor: Floor, sign: int) -> Dfa:
    """Among well-formed numbers, those for which `sign * number` clears the floor."""
    whole, _, fraction = format(floor.value.copy_abs(), "f").partition(".")
    fraction = fraction.rstrip("0")
    limits.NUMBER_DIGITS.check(len(whole) + len(fraction))

    def after_whole(at: _Reading) -> _Reading:
        return _Reading(at.sign, "fraction", 0, _compare(at.digits, len(whole)) or at.order)

    def step(at: _Reading, char: str) -> _Reading:
        if at.part == "exponent" or char == "+":
            return at
        if char == "-":
            return at._replace(sign=-sign)
        if char in ".eE":
            at = after_whole(at) if at.part == "whole" else at
            return at if char == "." else at._replace(part="exponent")
        bound = whole if at.part == "whole" else fraction
        order = at.order or _compare(int(char), int(bound[at.digits : at.digits + 1] or 0))
        return _Reading(at.sign, at.part, min(at.digits + 1, len(bound) + 1), order)

    def moves(at: _Reading) -> Iterator[tuple[int, _Reading]]:
        return ((index, step(at, char)) for index, char in enumerate(_ALPHABET))

    def accepts(at: _Reading) -> bool:
        at = after_whole(at) if at.part == "whole" else at
        order = at.order or -(at.digits < len(fraction))
        if floor.value and (at.sign < 0) != (floor.value < 0):
            return at.sign > 0
        return at.sign * order > 0 or (order == 0 and not floor.exclusive)

    return dfa.build([charset.of(char) for char in _ALPHABET], _Reading(sign), moves, accepts)


def _compare(left: int, right: int) -> int:
    return (left > right) - (left < right)
