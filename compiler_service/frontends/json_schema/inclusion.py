"""Proves that no value fits some formulas, however deep or recursive they are. That is how a schema includes another.

The solver's own proofs only save work, so they give up early. These go on to the limits of a whole compile. Values are
finite, so a proof may assume of the values inside another what it is proving: the smallest counterexample has none.
"""

import json
import math
from fractions import Fraction

from compiler_service import limits
from compiler_service.automata.bands import Band
from compiler_service.automata.spelling import as_utf8
from compiler_service.frontends.json_schema.document import Schema
from compiler_service.frontends.json_schema.membership import Membership
from compiler_service.frontends.json_schema.reader import FormulaReader
from compiler_service.frontends.json_schema.shapes import (
    ANYTHING,
    NO_FLOOR,
    AllOf,
    Array,
    Every,
    Formula,
    Not,
    Number,
    Size,
    String,
    Typed,
)
from compiler_service.frontends.json_schema.solver import Solver
from compiler_service.frontends.json_schema.strings import string_bands
from compiler_service.rules.counting import length_bounds
from compiler_service.rules.findings import Findings

_MOST_TRIED = 1_000  # Multiples between two bounds.


def is_provably_empty(formulas: AllOf) -> bool:
    """Tell whether there is a proof that no value fits all of the formulas. False proves nothing."""
    membership, unproved = Membership(FormulaReader(Findings())), set[frozenset[Formula]]()
    while True:
        prover = _Prover(membership, unproved)
        if not prover.is_empty(formulas):
            return False
        if not prover.assumed & unproved:
            return True


class _Prover(Solver):
    """A solver that proves emptiness by induction.

    Its proofs stand only if nothing that it `assumed` has ended up in `unproved`.
    """

    def __init__(self, membership: Membership, unproved: set[frozenset[Formula]]) -> None:
        super().__init__(membership)
        self.assumed: set[frozenset[Formula]] = set()
        self._unproved = unproved
        self._begun: set[frozenset[Formula]] = set()
        self._deadline = limits.MERGES.most

    def is_empty(self, formulas: AllOf) -> bool:
        key = frozenset(formulas)
        if key in self._unproved:
            return False
        if key in self._begun:
            self.assumed.add(key)
            return True
        self._begun.add(key)
        cheap_first = tuple(sorted(formulas, key=lambda formula: isinstance(formula, Not)))
        if _has_contradiction(formulas) or self._are_disjoint(ANYTHING, Every(cheap_first)):
            return True
        self._unproved.add(key)
        return False

    def _prove_empty_shape(self, shape: Typed) -> bool:
        if super()._prove_empty_shape(shape):
            return True
        if isinstance(shape, Array):
            return _no_count(shape)
        return _no_string(shape) if isinstance(shape, String) else isinstance(shape, Number) and _no_multiple(shape)


def _has_contradiction(formulas: AllOf) -> bool:
    """Tell whether a subschema stands beside the negation of its copy, as most do when two versions are compared."""
    asserted = {_comparison_key(formula) for formula in formulas}
    return any(isinstance(one, Not) and asserted.issuperset(map(_comparison_key, one.parts)) for one in formulas)


def _comparison_key(formula: Formula) -> object:
    """Return a key that is equal for copies of a subschema. One that may hold a reference equals only itself."""
    if not isinstance(formula, Schema):
        return formula
    text = json.dumps(formula.contents)
    return formula if 'ref"' in text.lower() else (formula.spec_version.name, text)


def _no_count(shape: Array) -> bool:
    """Tell whether the same items would have to be counted in ranges that do not meet."""
    counts: dict[object, Size] = {}
    for value, times, start in shape.contains:
        key = start, *map(_comparison_key, value)
        counts[key] = times.meet(counts.get(key, Size(0, shape.count.most)))
    return any(least > most for least, most in counts.values())


def _no_string(shape: String) -> bool:
    if any(language._replace(holds=not language.holds) in shape.languages for language in shape.languages):
        return True
    return bool(shape.languages or shape.other_than) and not any(map(_may_have_text, string_bands(shape, True)))


def _may_have_text(band: Band) -> bool:
    return length_bounds(as_utf8(band.texts), min(band.least, limits.LOWER_BOUND.most), band.most).admits(0, 0)


def _no_multiple(shape: Number) -> bool:
    divisors = [*map(Fraction, shape.multiple_of), *[Fraction(1)] * shape.integer]
    if not divisors or NO_FLOOR in (shape.floor, shape.negated_floor):
        return False
    step, low, high = max(divisors), Fraction(shape.floor.value), -Fraction(shape.negated_floor.value)
    first, last = math.ceil(low / step), math.floor(high / step)
    excluded = [low] * shape.floor.exclusive + [high] * shape.negated_floor.exclusive
    return last - first < _MOST_TRIED and all(
        number in excluded
        or any(number % divisor for divisor in divisors)
        or not all(number % Fraction(banned) for banned in shape.no_multiple_of)
        for number in (step * index for index in range(first, last + 1))
    )
