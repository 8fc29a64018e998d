"""Finds the texts of a number's multiples by arithmetic. An automaton would need a state for each remainder."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import product
from typing import NamedTuple


class _Scale(NamedTuple):
    """The constraints on numbers that have some count of digits after the point, written without the point."""

    step: int
    least: int
    most: int
    excluded: tuple[int, ...]

    def first(self, low: int, high: int, is_negative: bool) -> int | None:
        """Return the least magnitude from `low` to `high` that fits, or None."""
        least, most = (-self.most, -self.least) if is_negative else (self.least, self.most)
        low, high = max(low, least), min(high, most)
        if any(self.step % divisor == 0 for divisor in self.excluded):
            return None
        multiples = range(low + -low % self.step, high + 1, self.step)
        return next((one for one in multiples if all(one % divisor for divisor in self.excluded)), None)


@dataclass(frozen=True)
class Multiples:
    """Decimals of up to `longest` characters from `least` to `most`: multiples of `step`, and of none `excluded`.

    Each text that is passed in starts a JSON number with no exponent.
    """

    step: Fraction
    least: Fraction
    most: Fraction
    longest: int
    is_integer: bool  # Whether it is written with no point.
    excluded: tuple[Fraction, ...] = ()

    def accepts(self, text: bytes) -> bool:
        if not text[-1:].isdigit() or len(text) > self.longest:
            return False
        number = Fraction(text.decode())
        is_multiple = not number % self.step and all(number % divisor for divisor in self.excluded)
        return is_multiple and self.least <= number <= self.most

    def endings(self, text: bytes) -> Iterator[bytes]:
        """Yield accepted texts that extend this one: the least in magnitude for each sign and count of digits."""
        whole, point, fraction = text.removeprefix(b"-").partition(b".")
        read, is_whole = int(whole + fraction or b"0"), bool(point) or whole == b"0"
        for minus, wholes, places in product(
            (text[:1] == b"-",) if text else (False, True),
            (len(whole),) if is_whole else range(self._most_wholes, max(len(whole), 1) - 1, -1),
            range(len(fraction) or len(point), 1 if self.is_integer else max(self._places, len(fraction) + 1) + 1),
        ):
            if len(text) < minus + wholes + bool(places) + places <= self.longest:
                span = 10 ** (wholes + places - len(whole + fraction))
                low = max(read * span, 10 ** (wholes + places - 1) if wholes > 1 else 0)
                if (first := self._scales[places].first(low, (read + 1) * span - 1, minus)) is not None:
                    digits = b"%0*d" % (wholes + places, first)
                    yield b"-" * minus + digits[:wholes] + b"." * bool(places) + digits[wholes:]

    @cached_property
    def _scales(self) -> list[_Scale]:
        """The constraints as integers, for each count of digits after the point."""
        return [
            _Scale(
                (self.step * by).numerator,
                math.ceil(self.least * by),
                math.floor(self.most * by),
                tuple((one * by).numerator for one in self.excluded),
            )
            for by in (10**places for places in range(self.longest))
        ]

    @cached_property
    def _places(self) -> int:
        """The digits after the point that a multiple can need."""
        return next((places for places in range(self.longest) if (self.step * 10**places).denominator == 1), 0)

    @cached_property
    def _most_wholes(self) -> int:
        return len(str(int(max(-self.least, self.most))))
