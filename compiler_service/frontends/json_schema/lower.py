"""Writes the rules for a whole schema, value by value."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from compiler_service.errors import GrammarError, describe_location, located
from compiler_service.frontends.json_schema import document
from compiler_service.frontends.json_schema.arrays import is_set, write_array
from compiler_service.frontends.json_schema.notation import Notation
from compiler_service.frontends.json_schema.objects import write_object
from compiler_service.frontends.json_schema.outline import outline
from compiler_service.frontends.json_schema.relaxed import relax
from compiler_service.frontends.json_schema.shapes import (
    ANYTHING,
    AllOf,
    Array,
    Number,
    Object,
    Shape,
    String,
)
from compiler_service.frontends.json_schema.values import SchemaLowering, place_of
from compiler_service.rules.builder import Builder
from compiler_service.rules.mutable_rule import START, MutableRule
from compiler_service.rules.trim import EmptyGrammarError
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import RuleCall
from guiderail_shared.grammar.snapshot import RelaxedCheck, Snapshot
from guiderail_shared.grammar.source import CompileOptions

_MANY_ALTERNATIVES = 16
_FREE_TEXT = "the string is free text of any length: use an enum, pattern or format, or a generous maxLength"
_ANY_STYLE = CompileOptions(whitespace="flexible", key_order="any", extra_keys="allow")

_Containers = dict[tuple[Shape, Notation], RuleCall]


def lower_schema(builder: Builder, source: Any, options: CompileOptions, references: Mapping[str, Any]) -> Snapshot:
    """Lower a parsed JSON Schema to a snapshot. `references` are the other documents that it may refer to, by URI.

    With `options.tail`, the last fields are relaxed, and each constraint that this gives up is compiled as a check.
    """
    values, root = SchemaLowering(builder, options), (document.load(source, references),)
    if options.tail is None:
        return lower_formulas(values, root)
    loosened, names, given_up = relax(values, root, options.tail)
    checks = (
        RelaxedCheck(*one[:3], lower_formulas(SchemaLowering(Builder(), _ANY_STYLE), one.formulas).to_bytes())
        for one in given_up
    )
    return replace(lower_formulas(values, loosened, names), relaxed=names, checks=tuple(checks))


def lower_formulas(values: SchemaLowering, root: AllOf, tail: Collection[str] = ()) -> Snapshot:
    """Write the rules for the values that fit `root`. `tail` names the properties of the root that stay last."""
    containers: _Containers = {}
    values.solved.clear()
    values.call(root, values.notation)
    while values.unwritten:
        formulas, notation, rule, values.place = values.unwritten.popleft()
        with located(values.place):
            _write_value(values, formulas, notation, rule, containers, tail if formulas is root else ())
    try:
        snapshot = values.builder.build()
    except EmptyGrammarError as error:
        raise _unsatisfiable(values, root, error.productive) from None
    return replace(snapshot, outline=outline(values)) if values.options.is_served else snapshot


def _write_value(
    values: SchemaLowering,
    formulas: AllOf,
    notation: Notation,
    rule: MutableRule,
    containers: _Containers,
    tail: Collection[str],
) -> None:
    """Solve one value's formulas, and write its shapes as the alternatives of its rule."""
    shapes, end = values.shapes(formulas), rule.node(final=True)
    for path in notation.constants(values.constants(shapes, notation)):
        rule.path(START, *path, to=end)
    if sum(isinstance(shape, Object) for shape in shapes) > _MANY_ALTERNATIVES:
        values.advise("many kinds of object are followed at once: give each a required const that comes first")
    values.is_open = shapes == ANYTHING
    if values.is_open and formulas:
        values.builder.findings.advise(values.place, "any value is allowed: give it a type")
    for shape in shapes:
        if isinstance(shape, Number | String):
            values.check_digits(shape)
            for path in notation.scalars(shape):
                rule.path(START, *path, to=end)
            if isinstance(shape, String) and not shape.languages and shape.length.most == UNBOUNDED:
                values.advise(_FREE_TEXT)
        elif isinstance(shape, Array | Object):
            spellings = notation.spellings(shape)
            if isinstance(shape, Array) and values.options.syntax and spellings and is_set(values, shape):
                spellings = (spellings[0].in_sets,)
            for spelling in spellings:
                if (shape, spelling) not in containers:
                    containers[shape, spelling] = _write_container(values, shape, spelling, tail)
                rule.path(START, *notation.around[0], containers[shape, spelling], *notation.around[1], to=end)


def _write_container(
    values: SchemaLowering, shape: Array | Object, notation: Notation, tail: Collection[str]
) -> RuleCall:
    rule = values.builder.rule()
    if isinstance(shape, Array):
        write_array(values, shape, notation, rule)
    else:
        write_object(values, shape, notation, rule, tail)
    values.builder.count_edges(rule)
    return rule.call


def _unsatisfiable(values: SchemaLowering, formulas: AllOf, productive: frozenset[int]) -> GrammarError:
    """Return the error for a schema with no values. It blames the innermost required value that nothing fits."""
    seen, place, notation = set(), "", values.notation
    while formulas not in seen:
        seen.add(formulas)
        place = place_of(formulas, place)
        match values.solver.solve(formulas).shapes:
            case [Object() as shape]:
                needed = [values.membership.member(shape, name, loose=False) for name in shape.required]
            case [Array() as shape] if not (shape.contains or shape.unique):
                needed = [*shape.prefix, shape.rest][: shape.count.least]
            case _:
                break
        notation = next((one.inner for one in notation.spellings(shape)), notation)
        formulas = next((inner for inner in needed if values.call(inner, notation).rule not in productive), formulas)
    narrowed = [message for at, message in values.builder.findings.warnings if at == describe_location(place)]
    if narrowed:
        return GrammarError(f"no valid value can be generated: {narrowed[0]}", place)
    return GrammarError("the schema is unsatisfiable: no finite value fits it", place)
