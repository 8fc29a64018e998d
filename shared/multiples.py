"""The texts of the multiples of a number, found by arithmetic. An automaton would need a state for each remainder."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property


@dataclass(frozen=True)
class Multiples:
    """Decimals of up to `longest` characters that are multiples of `step`, from `least` to `most`.

    Each text that is passed in starts a JSON number with no exponent.
    """

    step: Fraction
    least: Fraction
    most: Fraction
    longest: int

    def accepts(self, text: bytes) -> bool:
        if not text[-1:].isdigit() or len(text) > self.longest:
            return False
        return self.least <= (number := Fraction(text.decode())) <= self.most and not number % self.step

    def endings(self, text: bytes) -> Iterator[bytes]:
        """Longer texts that start with this one: the least in magnitude for each sign and count of digits."""
        for minus in (text[:1] == b"-",) if text else (False, True):
            whole, point, fraction = text.removeprefix(b"-").partition(b".")
            read, is_whole = int(whole + fraction or b"0"), bool(point) or whole == b"0"
            for wholes in (len(whole),) if is_whole else range(self._most_wholes, max(len(whole), 1) - 1, -1):
                for places in range(len(fraction) or len(point), max(self._places, len(fraction) + len(point)) + 1):
                    if not len(text) < minus + wholes + bool(places) + places <= self.longest:
                        continue
                    unit, least, most = self._scales[places]
                    span = 10 ** (wholes + places - len(whole + fraction))
                    low = max(read * span, 10 ** (wholes + places - 1) if wholes > 1 else 0, -most if minus else least)
                    if (first := low + -low % unit) <= min((read + 1) * span - 1, -least if minus else most):
                        digits = b"%0*d" % (wholes + places, first)
                        yield b"-" * minus + digits[:wholes] + b"." * bool(places) + digits[wholes:]

    @cached_property
    def _scales(self) -> list[tuple[int, int, int]]:
        """For each count of digits after the point, the step and the bounds as numbers written without the point."""
        scales = (10**places for places in range(self.longest))
        return [((self.step * by).numerator, math.ceil(self.least * by), math.floor(self.most * by)) for by in scales]

    @cached_property
    def _places(self) -> int:
        """The digits after the point that a multiple can need."""
        return next((places for places in range(self.longest) if (self.step * 10**places).denominator == 1), 0)

    @cached_property
    def _most_wholes(self) -> int:
        return len(str(int(max(-self.least, self.most))))
