"""Holds what the writers of objects and arrays share: the rule for each inner value, and the tools to write with."""

from collections import deque
from typing import Any

from compiler_service.frontends.json_schema.call_notations import notation_for
from compiler_service.frontends.json_schema.document import Schema
from compiler_service.frontends.json_schema.membership import Membership
from compiler_service.frontends.json_schema.notation import Notation
from compiler_service.frontends.json_schema.numbers import numbers
from compiler_service.frontends.json_schema.reader import FormulaReader
from compiler_service.frontends.json_schema.shapes import AllOf, Constant, Formula, Not, Number, String
from compiler_service.frontends.json_schema.solver import Shapes, Solver
from compiler_service.rules.builder import Builder
from compiler_service.rules.mutable_rule import MutableRule
from guiderail_shared.grammar.rules import RuleCall
from guiderail_shared.grammar.source import CompileOptions


class SchemaLowering:
    """The state of one schema's lowering, with its queue of values whose rules are still to be written.

    There is one rule for each notation and set of formulas, so recursion in a schema stays finite.
    """

    def __init__(self, builder: Builder, options: CompileOptions) -> None:
        self.builder = builder
        self.options = options
        self.notation = notation_for(builder, options)  # Of the root.
        self.membership = Membership(FormulaReader(builder.findings))
        self.solver = Solver(self.membership)
        self.unwritten: deque[tuple[AllOf, Notation, MutableRule, str]] = deque()
        self.place = ""  # The pointer of the value being written.
        self.is_open = False  # Whether it can be anything, which needs one piece of advice and not one for each type.
        self.key_places = 0  # Spent so far, of `limits.KEY_PLACES`.
        self.solved: dict[frozenset[Formula], Shapes] = {}  # Each value that has been written, in that order.
        self._calls: dict[tuple[frozenset[Formula], Notation], RuleCall] = {}

    def call(self, formulas: AllOf, notation: Notation) -> RuleCall:
        """Return the call of the rule for the values that fit. A new rule is queued in `unwritten`."""
        key = frozenset(formulas), notation
        if key not in self._calls:
            rule = self.builder.rule()
            self._calls[key] = rule.call
            self.unwritten.append((formulas, notation, rule, place_of(formulas, self.place)))
        return self._calls[key]

    def shapes(self, formulas: AllOf) -> Shapes:
        """Solve a value's formulas, and keep the shapes for the outline. Warns if valid values were lost."""
        shapes, is_exact = self.solver.solve(formulas)
        if not is_exact:
            self.warn("the combinators here cannot be enforced exactly, so some valid values are never generated")
        self.solved[frozenset(formulas)] = shapes
        return shapes

    def constants(self, shapes: Shapes, notation: Notation) -> list[Any]:
        """Return the constants among these shapes. Warns of any that the notation cannot write, and leaves it out."""
        found = [shape.value for shape in shapes if isinstance(shape, Constant)]
        if len(kept := list(filter(notation.can_write, found))) < len(found):
            self.warn("this model's tool calls cannot hold some of the listed values, so those are never generated")
        return kept

    def check_digits(self, shape: Number | String, *, one_spelling: bool = False) -> None:
        """Warn if every number of the shape has too many digits to be generated."""
        if isinstance(shape, Number):
            texts, longest, _ = numbers(shape, one_spelling=one_spelling)
            if texts.shortest > longest:
                self.warn("these numbers have more digits than a float tells apart, so they are never generated")

    def warn(self, message: str) -> None:
        self.builder.findings.warn(self.place, message)

    def advise(self, message: str) -> None:
        """Add advice on the value in hand to the width report, unless the value can be anything."""
        if not self.is_open:
            self.builder.findings.advise(self.place, message)


def place_of(formulas: AllOf, default: str) -> str:
    """Return the pointer of the first subschema among the formulas, or failing that, inside a negation."""
    for formula in formulas:
        if isinstance(formula, Schema):
            return formula.pointer
    return next((place_of(formula.parts, default) for formula in formulas if isinstance(formula, Not)), default)
