"""Builds the automata of the JSON numbers that fit a shape.

They divide digit by digit, in exact decimals, and `comparison` holds them to their bounds.
"""

import math
from collections.abc import Iterator
from decimal import Decimal, localcontext
from fractions import Fraction
from functools import lru_cache, reduce
from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata import charset, dfa
from compiler_service.automata.dfa import Dfa
from compiler_service.frontends.json_schema.comparison import ANY_NUMBER, Comparison, within
from compiler_service.frontends.json_schema.shapes import NO_FLOOR, Floor, Number
from compiler_service.frontends.regex.lower import regex_dfa
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.multiples import Multiples

DIGITS = 20  # Before the point, and again after it: enough for any 64-bit integer and any float that has no exponent.
_FLOAT_DIGITS = 15  # Decimals of this many digits are all different floats.
_ALPHABET = "0123456789.-+eE"


class Numbers(NamedTuple):
    """The texts of some numbers: an automaton, and the limits that are checked outside it."""

    dfa: Dfa
    # In characters. Beside remainders, counting digits in the automaton would multiply states.
    longest: int = UNBOUNDED
    multiples: Multiples | None = None  # If given, the automaton checks only the syntax.


@lru_cache(maxsize=512)
def numbers(shape: Number, *, one_spelling: bool) -> Numbers:
    """Return the texts of the numbers that fit a shape. With `one_spelling`, no two texts are the same number."""
    floors = {sign: floor for sign, floor in ((1, shape.floor), (-1, shape.negated_floor)) if floor != NO_FLOOR}
    if not shape.integer:
        floors = {sign: _safe_for_floats(floor) for sign, floor in floors.items()}
    bounds = [Comparison(floor, sign) for sign, floor in floors.items()]
    minus = "" if 1 in floors and floors[1].value >= 0 else "-?"
    needed = max(
        (len(format(value, "f")) + 1 for value in (*(f.value for f in floors.values()), *shape.multiple_of)), default=0
    )
    for divisor in (*shape.multiple_of, *shape.no_multiple_of):
        limits.NUMBER_DIGITS.check(len(format(divisor, "f").replace(".", "")))
    if shape.multiple_of or shape.no_multiple_of or one_spelling:
        fraction = "" if shape.integer else r"(\.[0-9]*[1-9])?" if one_spelling else r"(\.[0-9]+)?"
        syntax = regex_dfa(f"{'(?!-0$)' * one_spelling}{minus}(0|[1-9][0-9]*){fraction}")
        usual = max(DIGITS + 1, min(needed, 2 * DIGITS))
        # A float reader must not round a number onto one that is excluded, or onto its neighbour in an array.
        rounds_badly = not shape.integer and (shape.no_multiple_of or one_spelling)
        if _remainders(shape.multiple_of + shape.no_multiple_of) > limits.REMAINDERS:
            lengths = (_FLOAT_DIGITS,) if rounds_badly else (usual, 2 * needed)
            options = (_by_arithmetic(shape, floors, longest) for longest in lengths)
            multiples = next((option for option in options if any(option.endings(b""))), None)
            if multiples is None or not one_spelling:
                return Numbers(syntax if multiples else dfa.NO_TEXT, multiples=multiples)
            if (count := (multiples.most - multiples.least) // multiples.step + 1) <= limits.LISTED_MULTIPLES:
                listed = (_plain(multiples.least + index * multiples.step) for index in range(count))
                return Numbers(dfa.one_of(frozenset(text for text in listed if multiples.accepts(text.encode()))))
        texts = reduce(dfa.intersection, map(_multiples, shape.multiple_of), syntax)
        texts = reduce(dfa.difference, map(_multiples, shape.no_multiple_of), texts)
        # Remainders multiply the states of a comparison, so each of those is made minimal first.
        texts = reduce(dfa.intersection, (within(ANY_NUMBER, [bound]) for bound in bounds), texts)
        return Numbers(texts, _FLOAT_DIGITS if rounds_badly else max(usual, texts.shortest))
    for digits in (DIGITS, max(DIGITS, needed)):  # The bounds may leave only numbers that are longer than usual.
        source = f"{minus}(0|[1-9][0-9]{{0,{digits - 1}}})"
        if not shape.integer:
            source += rf"(\.[0-9]{{1,{digits}}})?"
            if not any(floor.value for floor in floors.values()):  # An exponent moves a number past any bound but zero.
                source += "([eE][+-]?[0-9]{1,2})?"
        texts = within(regex_dfa(source), bounds)
        if texts.finals:
            break
    if not shape.integer and any(floor.value for floor in floors.values()):
        texts = dfa.union(texts, _scientific(shape))
    return Numbers(texts)


def _scientific(shape: Number) -> Dfa:
    """Accept numbers with one digit before the point, for each power of ten that lies wholly within the bounds."""

    def exponents(sign: int) -> str:
        def holds(power: int) -> bool:
            number = Decimal(f"{sign}e{power}")
            return shape.floor.holds(number) and shape.negated_floor.holds(-number)

        powers = (power for power in range(-99, 100) if holds(power) and holds(power + 1))
        return "|".join(
            ("-" if power < 0 else r"\+?") + ("0?" if abs(power) < 10 else "") + str(abs(power)) for power in powers
        )

    forms = (
        rf"{minus}[1-9](\.[0-9]{{1,{DIGITS}}})?[eE]({powers})"
        for minus, sign in (("", 1), ("-", -1))
        if (powers := exponents(sign))
    )
    return regex_dfa("|".join(forms) or "(?!)")


def _remainders(divisors: tuple[Decimal, ...]) -> int:
    """Count the remainders that an automaton would have to tell apart. Zeros at either end of a divisor add none."""
    digits = (format(divisor, "f").replace(".", "") for divisor in divisors)
    return math.lcm(*(int(text.strip("0")) for text in digits))


def _plain(number: Fraction) -> str:
    """Write a number with no exponent and no trailing zero."""
    with localcontext(prec=3 * limits.NUMBER_DIGITS.most):
        return format(Decimal(number.numerator) / number.denominator, "f")


def _by_arithmetic(shape: Number, floors: dict[int, Floor], longest: int) -> Multiples:
    """Describe the shape's numbers as a progression, which is checked by arithmetic and needs no states."""
    steps = [*map(Fraction, shape.multiple_of), *[Fraction(1)] * shape.integer] or [Fraction(1, 10 ** (longest - 2))]
    step = Fraction(math.lcm(*(one.numerator for one in steps)), math.gcd(*(one.denominator for one in steps)))

    def first(floor: Floor) -> Fraction:
        times = Fraction(floor.value) / step
        return step * (math.floor(times) + 1 if floor.exclusive else math.ceil(times))

    least, negated_most = (first(floors.get(sign, Floor(Decimal(f"-1e{longest}"), True))) for sign in (1, -1))
    return Multiples(step, least, -negated_most, longest, shape.integer, tuple(map(Fraction, shape.no_multiple_of)))


@lru_cache(maxsize=512)
def _multiples(divisor: Decimal) -> Dfa:
    """Accept the multiples of a divisor, among well-formed numbers with no exponent.

    Final zeros are counted apart, so a power of ten costs little.
    """
    whole, _, fraction = format(divisor, "f").partition(".")
    places, digits = len(fraction.rstrip("0")), whole + fraction.rstrip("0")
    modulus, zeros = int(digits.rstrip("0")), len(digits) - len(digits.rstrip("0"))

    def append(remainder: int, held: int, digit: int) -> tuple[int, int]:
        if digit:
            return (remainder * 10 ** (held + 1) + digit) % modulus, 0
        return (remainder, held + 1) if held < zeros else (remainder * 10 % modulus, held)

    def moves(at: tuple[int, int, int]) -> Iterator[tuple[int, tuple[int, int, int]]]:
        remainder, held, read = at  # `read` counts the digits after the point, and is -1 before it.
        if read == places:
            yield 0, at
            return
        yield from ((digit, (*append(remainder, held, digit), read + (read >= 0))) for digit in range(10))
        if read < 0:
            yield from ((_ALPHABET.index("."), (remainder, held, 0)), (_ALPHABET.index("-"), at))

    def accepts(at: tuple[int, int, int]) -> bool:
        return at[0] * 10 ** (places - max(at[2], 0)) % modulus == 0 and at[1] == zeros

    return dfa.build([charset.of(char) for char in _ALPHABET], (0, zeros, -1), moves, accepts)


def _safe_for_floats(floor: Floor) -> Floor:
    """Move an exclusive bound to the next float, or a float parser would round 0.99999999999999999 to an excluded 1."""
    following = math.nextafter(float(floor.value), math.inf)
    if floor.exclusive and floor.value and math.isfinite(following):
        return Floor(Decimal(repr(following)), False)
    return floor
