"""Negates a shape within its type. The result is a union of shapes: one for each way to fail it."""

from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from compiler_service.frontends.json_schema.shapes import (
    NEVER,
    NO_FLOOR,
    AllOf,
    Array,
    Constant,
    Contains,
    Floor,
    Leaf,
    Members,
    Not,
    Number,
    Object,
    Shape,
    Size,
    String,
    Typed,
    exact,
)
from guiderail_shared.grammar.bounds import UNBOUNDED


@lru_cache(maxsize=4096)
def complement(shape: Shape) -> tuple[Typed, ...]:
    """Return shapes that together accept the values of this shape's type that it does not."""
    match shape:
        case Constant(str(text)):
            return (String(other_than=frozenset({text})),)
        case Constant(value):
            return complement(_singleton(value))
        case Number():
            return tuple(_not_number(shape))
        case String(length, languages):
            others = (String(languages=(language._replace(holds=not language.holds),)) for language in languages)
            return *map(String, _outside(length)), *others
        case Array():
            return tuple(_not_array(shape))
        case Object():
            return tuple(_not_object(shape))


def _singleton(value: Any) -> Typed:
    """Return the shape that accepts only this number, array or object."""
    if isinstance(value, list):
        return Array(Size(len(value), len(value)), tuple((Leaf((Constant(item),)),) for item in value))
    if isinstance(value, dict):
        properties: dict[str, AllOf] = {name: (Leaf((Constant(member),)),) for name, member in value.items()}
        return Object(properties=properties, required=tuple(value), every=(Members((), frozenset(value), (NEVER,)),))
    return Number(False, Floor(exact(value), False), Floor(exact(-value), False))


def _outside(size: Size) -> Iterator[Size]:
    if size.least:
        yield Size(0, size.least - 1)
    if size.most < UNBOUNDED:
        yield Size(size.most + 1)


def _not_number(shape: Number) -> Iterator[Number]:
    for floor, opposite in ((shape.floor, "negated_floor"), (shape.negated_floor, "floor")):
        if floor != NO_FLOOR:
            bound: dict[str, Any] = {opposite: Floor(floor.value.copy_negate(), not floor.exclusive)}
            yield Number(**bound)
    for divisor in shape.multiple_of + (Decimal(1),) * shape.integer:
        yield Number(no_multiple_of=(divisor,))


def _not_array(shape: Array) -> Iterator[Array]:
    yield from map(Array, _outside(shape.count))
    for index, item in enumerate(shape.prefix):
        if item:
            yield Array(Size(index + 1), (*[()] * index, (Not(item),)))
    if shape.rest:
        yield Array(Size(len(shape.prefix) + 1), contains=(Contains((Not(shape.rest),), Size(1), len(shape.prefix)),))
    for contains in shape.contains:
        yield from (Array(contains=(contains._replace(times=times),)) for times in _outside(contains.times))
    if shape.unique:
        yield Array(Size(2), repeats=True)


def _not_object(shape: Object) -> Iterator[Object]:
    for name in shape.required:
        yield Object(properties={name: (NEVER,)})
    for name, value in shape.properties.items():
        if value:
            yield Object(properties={name: (Not(value),)}, required=(name,))
    for members in shape.every:
        yield Object(some=(members._replace(value=(Not(members.value),)),))
    yield from map(Object, _outside(shape.count))
