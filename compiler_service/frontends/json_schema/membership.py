"""Tells whether a given value fits a formula.

Patterns and formats have doubtful cases. Each question is therefore asked in one of two ways: whether the value
certainly fits, or, if `loose`, whether it may. A negation swaps the two.
"""

import re
from fractions import Fraction
from typing import Any

from compiler_service import limits
from compiler_service.frontends.json_schema.document import Schema
from compiler_service.frontends.json_schema.reader import FormulaReader
from compiler_service.frontends.json_schema.shapes import (
    SHAPE_OF,
    AllOf,
    Array,
    Either,
    Every,
    Formula,
    Leaf,
    Members,
    Not,
    Number,
    Object,
    String,
    Typed,
    both,
    exact,
    identity,
)
from compiler_service.frontends.json_schema.strings import is_in

_SURROGATE = re.compile("[\ud800-\udfff]")


class Membership:
    """Validates values against formulas. It also counts the `steps` that it and the solver take."""

    def __init__(self, reader: FormulaReader) -> None:
        self.reader = reader
        self.steps = 0

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        limits.MERGES.check(self.steps)

    def fits(self, formulas: AllOf, value: Any, loose: bool) -> bool:
        return all(self._fits(formula, value, loose) for formula in formulas)

    def covers(self, members: Members, name: str, loose: bool) -> bool:
        """Tell whether `members` applies to the key with this name."""
        return name not in members.other_than and self.fits(members.keys, name, loose)

    def member(self, shape: Object, name: str, loose: bool) -> AllOf:
        """Return all the formulas that the value under a key must fit."""
        formulas = shape.properties.get(name, ())
        for members in shape.every:
            if self.covers(members, name, not loose):
                formulas = both(formulas, members.value)
        return formulas

    def admits(self, shape: Typed, value: Any, loose: bool) -> bool:
        """Tell whether the shape accepts a value that is known to be of its type."""
        match shape:
            case Number():
                # In draft 4, 1.0 is no integer.
                return _admits_number(shape, value) and (loose or not shape.integer or isinstance(value, int))
            case String(length, languages, other_than):
                matches = (is_in(one, value, loose == one.holds) == one.holds for one in languages)
                is_doubtful = bool(languages and _SURROGATE.search(value))  # No automaton reads a lone surrogate.
                return length.holds(len(value)) and value not in other_than and (loose if is_doubtful else all(matches))
            case Array():
                return self._admits_array(shape, value, loose)
            case Object():
                return self._admits_object(shape, value, loose)

    def _fits(self, formula: Formula, value: Any, loose: bool) -> bool:
        match formula:
            case Leaf():
                shape = formula.typed.get(SHAPE_OF.get(type(value)))
                return identity(value) in formula.constants if shape is None else self.admits(shape, value, loose)
            case Schema():
                return self._fits(self.reader.formula(formula), value, loose)
            case Every(parts):
                self.spend()
                return self.fits(parts, value, loose)
            case Either(parts):
                self.spend()
                return any(self._fits(part, value, loose) for part in parts)
            case Not(parts):
                return not self.fits(parts, value, not loose)

    def _admits_array(self, shape: Array, items: list[Any], loose: bool) -> bool:
        has_repeats = len(set(map(identity, items))) < len(items)
        if not shape.count.holds(len(items)) or (shape.unique if has_repeats else shape.repeats):
            return False
        for value, count, start in shape.contains:
            found = [sum(self.fits(value, item, way) for item in items[start:]) for way in (loose, not loose)]
            if found[0] < count.least or found[1] > count.most:
                return False
        return all(self.fits(shape.item(index), item, loose) for index, item in enumerate(items))

    def _admits_object(self, shape: Object, value: dict[str, Any], loose: bool) -> bool:
        def has(members: Members) -> bool:
            return any(
                self.covers(members, key, loose) and self.fits(members.value, value[key], loose) for key in value
            )

        return (
            shape.count.holds(len(value))
            and all(name in value for name in shape.required)
            and all(self.fits(self.member(shape, name, loose), value[name], loose) for name in value)
            and all(map(has, shape.some))
        )


def _admits_number(shape: Number, value: float) -> bool:
    number = exact(value)
    return (
        shape.floor.holds(number)
        and shape.negated_floor.holds(number.copy_negate())
        and all(
            Fraction(number) % Fraction(divisor) == 0 for divisor in shape.multiple_of + (exact(1),) * shape.integer
        )
        and all(Fraction(number) % Fraction(divisor) != 0 for divisor in shape.no_multiple_of)
    )
