"""Writes a schema's outline: for each value that has been lowered, the keywords that limit it.

A decoder reads it to name the keyword that overruled a model, and to weigh an enum's `values`. It is a JSON list with
an entry for each value, the root first. An entry lists alternatives in JSON Schema's own words, with the index of
another entry in place of a subschema.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from compiler_service.frontends.json_schema.formats import FORMATS
from compiler_service.frontends.json_schema.shapes import (
    NO_FLOOR,
    AllOf,
    Array,
    Constant,
    Number,
    Object,
    Size,
    String,
    Typed,
)
from compiler_service.frontends.json_schema.solver import Shapes
from compiler_service.frontends.json_schema.values import SchemaLowering
from guiderail_shared.grammar.bounds import UNBOUNDED

Json = dict[str, Any]

_MOST_LISTED = 1_024
_TYPES = {str: "string", int: "number", float: "number", dict: "object", list: "array", bool: "boolean"}


def outline(values: SchemaLowering) -> str:
    """Return the outline of all the values that have been written, as JSON text."""
    indexes = {formulas: index for index, formulas in enumerate(values.solved)}

    def entries(*options: AllOf) -> list[int]:
        return [indexes[key] for key in map(frozenset, options) if key in indexes]

    def describe(shape: Typed) -> Json:
        match shape:
            case Number():
                return {"type": "number", **dict(_number(shape))}
            case String():
                return {"type": "string", **dict(_string(shape))}
            case Array():
                flags = {"uniqueItems": shape.unique, "contains": bool(shape.contains)}
                inner = {"prefixItems": list(map(entries, shape.prefix)), "items": entries(shape.rest)}
                return {"type": "array", **inner, **dict(_sizes(shape.count, "Items")), **_that_hold(flags)}
            case Object():
                named = {name: entries(values.membership.member(shape, name, loose=False)) for name in shape.names}
                others = entries((), *(members.value for members in shape.every))
                inner = {"properties": named, "additionalProperties": others}
                negated = _that_hold({"not": bool(shape.some)})
                return {"type": "object", **inner, **dict(_sizes(shape.count, "Properties")), **negated}

    described = [
        [*_constants(shapes), *(describe(shape) for shape in shapes if not isinstance(shape, Constant))]
        for shapes in values.solved.values()
    ]
    return json.dumps(described, separators=(",", ":"))


def _constants(shapes: Shapes) -> Iterable[Json]:
    values = [shape.value for shape in shapes if isinstance(shape, Constant)]
    kinds = [_TYPES.get(type(value), "null") for value in values]
    keyword = "const" if len(shapes) == 1 else "enum"
    whole = {"null", "boolean"} if kinds.count("boolean") == 2 else {"null"}
    for kind in dict.fromkeys(kinds):
        is_listed = kind not in ("object", "array") and len(values) <= _MOST_LISTED
        listed = (
            {"values": [value for value, its in zip(values, kinds, strict=True) if its == kind]} if is_listed else {}
        )
        yield {"type": kind, **_that_hold({keyword: kind not in whole}), **listed}


def _number(shape: Number) -> Iterator[tuple[str, Any]]:
    for name, floor, sign in (("minimum", shape.floor, 1), ("maximum", shape.negated_floor, -1)):
        if floor != NO_FLOOR:
            yield f"exclusive{name.title()}" if floor.exclusive else name, sign * float(floor.value)
    flags = {"integer": shape.integer, "multipleOf": bool(shape.multiple_of), "not": bool(shape.no_multiple_of)}
    yield from _that_hold(flags).items()


def _string(shape: String) -> Iterator[tuple[str, Any]]:
    formats = [FORMATS[one.source] for one in shape.languages if one.keyword == "format" and one.holds]
    is_implied = any(one.longest == shape.length.most for one in formats)
    yield from _sizes(Size(shape.length.least) if is_implied else shape.length, "Length")
    yield from ((one.keyword if one.holds else "not", True) for one in shape.languages)
    yield from _that_hold({"not": bool(shape.other_than)}).items()


def _sizes(size: Size, noun: str) -> Iterator[tuple[str, int]]:
    if size.least:
        yield f"min{noun}", size.least
    if size.most < UNBOUNDED:
        yield f"max{noun}", size.most


def _that_hold(flags: dict[str, bool]) -> dict[str, bool]:
    return {name: True for name, holds in flags.items() if holds}
