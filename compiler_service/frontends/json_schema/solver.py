"""Solves formulas to unions of shapes.

It starts from `ANYTHING`, the union of all types, and applies one part of the formula after the other: it intersects
the union with a part, or subtracts a part that is negated. For a schema with these keywords:

    keywords                                                   the union after them
    "type": ["integer", "string", "null"],
    "minimum": 0, "maxLength": 8                               string of up to 8 | integer >= 0 | null
    "not": {"type": "integer", "minimum": 10, "maximum": 20}   string of up to 8 | integer 0 to 9 | integer > 20 | null

The subtraction keeps the string and null whole, since they share no value with the negated part. The integer meets each
way to fail that part: below 10, above 20, and no integer. The last leaves an empty shape, which is dropped.

Both operations may lose valid values but never gain an invalid one. Whenever they do lose some, the solution says that
it is not exact.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from compiler_service import limits
from compiler_service.frontends.json_schema.complement import complement
from compiler_service.frontends.json_schema.document import Schema
from compiler_service.frontends.json_schema.membership import Membership
from compiler_service.frontends.json_schema.shapes import (
    ANYTHING,
    SHAPE_OF,
    AllOf,
    Array,
    Constant,
    Either,
    Every,
    Formula,
    Leaf,
    Members,
    Not,
    Number,
    Object,
    Shape,
    String,
    Typed,
    both,
    exact,
)
from compiler_service.frontends.json_schema.strings import keys_dfa, string_bands

Shapes = tuple[Shape, ...]


class Solution(NamedTuple):
    """A union of shapes. Unless it `is_exact`, it lacks some of the values that fit the formulas."""

    shapes: Shapes
    is_exact: bool


class Solver:
    """Solves formulas and proves them empty, within budgets of steps."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._losses = 0
        self._depth = 0
        self._deadline = 0  # In steps: when the proof or the solution in hand has had its share.
        self._empty: dict[object, bool] = {}
        self._disjoint: dict[tuple[Shape, Formula], bool] = {}

    def solve(self, formulas: AllOf) -> Solution:
        """Return the union of shapes that fit all of the formulas.

        An object in the solution has no `some` that a declared key could satisfy.
        """
        before, self._deadline = self._losses, self._membership.steps + limits.SOLUTION_STEPS
        shapes = self._intersect(ANYTHING, Every(formulas))
        shapes = tuple(one for shape in shapes for one in self._named_witnesses(shape))
        self._membership.spend(sum(len(shape.names) for shape in shapes if isinstance(shape, Object)))  # To write.
        is_exact, self._losses = self._losses == before, before
        return Solution(shapes, is_exact)

    def is_empty(self, formulas: AllOf) -> bool:
        """Tell whether a short proof shows that no value fits. Trimming the rules later finds all that this misses."""
        if _has_false(formulas):
            return True
        # Each negated `additionalProperties: false` is another formula that says nothing.
        formulas = tuple(one for one in formulas if not (isinstance(one, Not) and _has_false(one.parts)))
        key = frozenset(formulas)
        if key in self._empty:
            return self._empty[key]
        if any(isinstance(formula, Not) and key.issuperset(formula.parts) for formula in formulas):
            return True
        if self._depth == limits.PROOF_DEPTH:
            return False
        deadline = self._deadline
        if not self._depth:
            self._deadline = self._membership.steps + limits.PROOF_STEPS
        self._empty[key] = False  # What a recursive schema finds.
        self._depth += 1
        cheap_first = tuple(sorted(formulas, key=lambda formula: isinstance(formula, Not)))
        is_empty = self._empty[key] = self._are_disjoint(ANYTHING, Every(cheap_first))
        self._depth -= 1
        if self._depth and self._is_past_deadline and not is_empty:
            del self._empty[key]  # It was cut short by the proof around it.
        self._deadline = deadline
        return is_empty

    @property
    def _is_past_deadline(self) -> bool:
        return self._membership.steps > self._deadline

    @property
    def _is_over_budget(self) -> bool:
        return self._membership.steps > limits.SCHEMA_STEPS

    def _are_disjoint(self, shapes: Shapes, formula: Formula) -> bool:
        """Tell whether it is certain that no value of these shapes fits the formula."""
        before = self._losses
        nothing = not self._pruned(self._intersect(shapes, formula)) and self._losses == before
        self._losses = before
        return nothing

    def _intersect(self, shapes: Shapes, formula: Formula) -> Shapes:
        self._membership.spend()
        match formula:
            case _ if not shapes:
                pass
            case _ if self._depth and self._is_past_deadline:
                self._losses += 1
                return ()
            case Schema():
                return self._intersect(shapes, self._membership.reader.formula(formula))
            case Leaf():
                if shapes is ANYTHING:
                    return formula.shapes
                return tuple(dict.fromkeys(met for shape in shapes for met in self._meet(shape, formula)))
            case Every(parts):
                for part in parts:
                    shapes = self._bounded(shapes, self._intersect(shapes, part))
            case Either(parts):
                return self._pruned(kept for part in parts for kept in self._intersect(shapes, part))
            case Not(parts):
                return self._subtract(shapes, parts[0] if len(parts) == 1 else Every(parts))
        return shapes

    def _subtract(self, shapes: Shapes, formula: Formula) -> Shapes:
        match formula:
            case Schema():
                return self._subtract(shapes, self._membership.reader.formula(formula))
            case Either(parts):
                for part in parts:
                    shapes = self._bounded(shapes, self._subtract(shapes, part))
                return shapes
            case Not(parts):
                return self._pruned(self._intersect(shapes, Every(parts)))
            case _:
                return _without_subsumed([rest for shape in shapes for rest in self._subtract_from(shape, formula)])

    def _subtract_from(self, shape: Shape, formula: Leaf | Every) -> Shapes:
        self._membership.spend()
        if isinstance(shape, Constant):
            return self._checked(shape, (Not((formula,)),))
        is_disjoint = self._disjoint.get((shape, formula))
        if is_disjoint is None:
            is_disjoint = self._are_disjoint((shape,), formula)
            if is_disjoint or not self._depth:
                self._disjoint[shape, formula] = is_disjoint
        if is_disjoint:
            return (shape,)
        if self._depth and self._is_past_deadline:
            self._losses += 1
            return ()
        if isinstance(formula, Every):
            return tuple(rest for part in formula.parts for rest in self._subtract((shape,), part))
        shapes: Any = (shape,)
        for other in formula.shapes:
            if type(shape) is (SHAPE_OF.get(type(other.value)) if isinstance(other, Constant) else type(other)):
                rests = self._pruned(one.meet(failure) for one in shapes for failure in complement(other))
                shapes = self._bounded(shapes, rests, is_removal=True) if isinstance(shape, Object | Array) else rests
        return tuple(shapes)

    def _meet(self, shape: Shape, leaf: Leaf) -> Iterable[Shape]:
        """Intersect one shape with a leaf."""
        if isinstance(shape, Constant):
            if SHAPE_OF.get(type(shape.value)) in leaf.typed:
                return self._checked(shape, (leaf,))
            return (shape,) if shape.identity in leaf.constants else ()
        if other := leaf.typed.get(type(shape)):
            self._membership.spend(1 + len(shape.properties) // 16 if isinstance(shape, Object) else 1)
            return (shape.meet(other),)
        own = (Leaf((shape,)),)
        constants = (one for one in leaf.constants.values() if SHAPE_OF.get(type(one.value)) is type(shape))
        return (kept for constant in constants for kept in self._checked(constant, own))

    def _checked(self, constant: Constant, formulas: AllOf) -> Shapes:
        """Return the constant if it certainly fits, and otherwise nothing. Dropping one that may fit is a loss."""
        value, leaf = constant.value, formulas[0]
        is_whole_float = isinstance(value, float) and value.is_integer()
        if is_whole_float and isinstance(leaf, Leaf) and leaf.typed.get(Number, Number()).integer:
            constant = Constant(int(exact(value)))
        if not self._membership.fits(formulas, constant.value, loose=False):
            self._losses += self._membership.fits(formulas, constant.value, loose=True)
            return ()
        return (constant,)

    def _bounded(self, before: Shapes, after: Shapes, *, is_removal: bool = False) -> Shapes:
        """Limit the shapes that an operation has produced.

        A wide union is kept whole, and only a product of unions is cut short.
        """
        limits.ALTERNATIVES.check(len(after))
        allowance = 1 if self._is_over_budget else limits.KEPT_ALTERNATIVES // (8 if self._is_past_deadline else 1)
        most = max(len(before), allowance)
        is_product = len(before) > len(ANYTHING) or (self._is_over_budget and is_removal)
        if len(after) <= most or not is_product:
            return after
        typed = [shape for shape in after if not isinstance(shape, Constant)]
        self._losses += len(typed) > most
        return *typed[:most], *(shape for shape in after if isinstance(shape, Constant))

    def _pruned(self, shapes: Iterable[Shape]) -> Shapes:
        """Drop the shapes that repeat or are proved empty."""
        return tuple(one for one in dict.fromkeys(shapes) if isinstance(one, Constant) or not self._is_empty_shape(one))

    def _is_empty_shape(self, shape: Typed) -> bool:
        if shape not in self._empty:
            self._membership.spend(1 + len(shape.demands) // 8 if isinstance(shape, Object) else 1)
            is_empty = self._prove_empty_shape(shape)
            if not is_empty and self._depth:
                return False  # A proof with more depth left might succeed.
            self._empty[shape] = is_empty
        return self._empty[shape]

    def _prove_empty_shape(self, shape: Typed) -> bool:
        match shape:
            case Number():
                return _no_number(shape)
            case String(length):
                return length.least > length.most or (len(shape.languages) > 1 and not string_bands(shape, True))
            case Array():
                return self._no_array(shape)
            case Object():
                return self._no_object(shape)

    def _no_array(self, shape: Array) -> bool:
        least, most = shape.count
        if least > most or (shape.unique and shape.repeats):
            return True
        for value, count, start in shape.contains:
            places = range(start, min(max(len(shape.prefix), start) + 1, most))
            if count.least and all(self.is_empty(both(shape.item(index), value)) for index in places):
                return True
        return any(self.is_empty(shape.item(index)) for index in range(min(least, len(shape.prefix) + 1)))

    def _no_object(self, shape: Object) -> bool:
        if max(shape.count.least, len(shape.required)) > shape.count.most:
            return True
        values = [self._membership.member(shape, name, loose=True) for name in shape.required]
        return any(map(self.is_empty, values)) or any(
            not self._may_be_undeclared(shape, members) and next(self._witnesses(shape, members), None) is None
            for members in shape.some
        )

    def _witnesses(self, shape: Object, members: Members) -> Iterator[str]:
        """Yield the declared keys that could be the one which `members` asks for."""
        names = both(shape.names, tuple(sorted({name for rule in shape.every for name in rule.other_than})))
        covered = (name for name in names if self._membership.covers(members, name, loose=True))
        for name in covered:
            if not self.is_empty(both(self._membership.member(shape, name, loose=True), members.value)):
                yield name

    def _may_be_undeclared(self, shape: Object, members: Members) -> bool:
        """Tell whether an undeclared key could be the one which `members` asks for."""
        keys = members.keys
        for rule in shape.every:
            if self.is_empty(both(rule.value, members.value)):
                keys += (Not(rule.keys),)
        return not self.is_empty(members.value) and bool(keys_dfa(self._membership.reader, keys, loose=True).finals)

    def _named_witnesses(self, shape: Shape) -> Shapes:
        """Split an object by which declared key, if any, satisfies each of its `some`."""
        if not (isinstance(shape, Object) and shape.some):
            return (shape,)
        unnamed = {name: () for rule in shape.every + shape.some for name in sorted(rule.other_than)}
        shape = replace(shape, properties={**unnamed, **shape.properties})
        shapes: Any = (replace(shape, some=()),)
        for members in shape.some:
            names = [name for name in self._witnesses(shape, members) if self._membership.covers(members, name, False)]
            ways = [Object(properties={name: members.value}, required=(name,)) for name in names]
            ways += [Object(some=(members._replace(other_than=frozenset()),))] * self._may_be_undeclared(shape, members)
            split = _without_subsumed([one.meet(way) for one in shapes for way in ways])
            shapes = self._bounded(shapes, split, is_removal=True)
        return tuple(shapes)


def _has_false(formulas: AllOf) -> bool:
    return any(isinstance(formula, Schema) and formula.contents is False for formula in formulas)


def _without_subsumed(shapes: list[Shape]) -> Shapes:
    """Drop the objects that demand more than another does."""
    distinct = list(dict.fromkeys(shapes))
    kept: list[Object] = []
    for shape in sorted((one for one in distinct if isinstance(one, Object)), key=lambda one: len(one.demands)):
        if not any(wider.demands <= shape.demands for wider in kept):
            kept.append(shape)
    return *kept, *(shape for shape in distinct if not isinstance(shape, Object))


def _no_number(shape: Number) -> bool:
    low, high = shape.floor, shape.negated_floor
    if not (low.holds(high.value.copy_negate()) and high.holds(low.value.copy_negate())):
        return True
    divisors = shape.multiple_of + (exact(1),) * shape.integer
    return any(Fraction(divisor) % Fraction(banned) == 0 for divisor in divisors for banned in shape.no_multiple_of)
