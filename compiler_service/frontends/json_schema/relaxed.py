"""Holds the last properties of the root object only to their types, and lists the constraints that this gives up."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from compiler_service.errors import GrammarError
from compiler_service.frontends.json_schema.document import Schema
from compiler_service.frontends.json_schema.shapes import (
    FALSE,
    NULL,
    SHAPE_OF,
    TRUE,
    AllOf,
    Array,
    Constant,
    Either,
    Formula,
    Leaf,
    Number,
    Object,
    Shape,
    String,
)
from compiler_service.frontends.json_schema.values import SchemaLowering, place_of
from guiderail_shared.grammar.source import Tail, escape_surrogates

# Each constraining keyword, with those that it needs beside it to mean what it does.
_KEYWORDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("enum", "const", "anyOf", "oneOf", "not", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("minLength", "maxLength", "pattern", "format", "multipleOf"), ()),
    **dict.fromkeys(("minItems", "maxItems", "uniqueItems", "prefixItems"), ()),
    **dict.fromkeys(("minProperties", "maxProperties", "required", "propertyNames"), ()),
    **dict.fromkeys(("properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"), ()),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), ()),
    "if": ("then", "else"),
    "items": ("additionalItems",),
    "contains": ("minContains", "maxContains"),
    "additionalProperties": (),
}
_DRAFT4_FLAGS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}


class Relaxed(NamedTuple):
    """A constraint that is given up. `formulas` hold for the values that keep it."""

    field: str
    keyword: str
    place: str
    formulas: AllOf


def relax(values: SchemaLowering, root: AllOf, tail: Tail) -> tuple[AllOf, tuple[str, ...], list[Relaxed]]:
    """Relax the tail's fields. Returns the looser root, the names of those fields, and the constraints given up."""
    shapes = values.shapes(root)
    objects = [shape for shape in shapes if isinstance(shape, Object)]
    if not (fields := _tail_fields(values, objects, tail)):
        return root, (), []
    if values.options.key_order == "any":
        raise GrammarError("relaxed fields come last, so key_order cannot be 'any'")
    for shape in objects:
        for name, following in pairwise(shape.names):
            if name in fields and following not in fields:
                reason = f"the relaxed field '{name}' stands before the core field '{following}'; put it last"
                raise GrammarError(reason, place_of(fields[name], ""))
    types = {name: _types(values.solver.solve(formulas).shapes) for name, formulas in fields.items()}
    for name, leaf in types.items():
        if escape_surrogates(name) != name:
            raise GrammarError(f"'{name}' cannot be relaxed: it holds a lone surrogate", place_of(fields[name], ""))
        if values.options.extra_keys == "declared" and leaf.typed.keys() & {Array, Object}:
            raise GrammarError(f"relaxed, '{name}' declares no keys, so extra_keys cannot be 'declared'")
    given_up = [
        Relaxed(name, keyword, escape_surrogates(place), (types[name], part))
        for name, formulas in fields.items()
        for keyword, place, part in _constraints(formulas)
    ]
    loosened = (_loosened(shape, types) if isinstance(shape, Object) else shape for shape in shapes)
    return (Either(tuple(Leaf((shape,)) for shape in loosened)),), tuple(fields), given_up


def _tail_fields(values: SchemaLowering, objects: list[Object], tail: Tail) -> dict[str, AllOf]:
    """Find the fields to relax, with their formulas: those named or marked or, if one is needed, a last free string."""
    members = [(name, values.membership.member(shape, name, loose=False)) for shape in objects for name in shape.names]
    if unknown := set(tail.fields).difference(name for name, _ in members):
        raise GrammarError(f"relaxed_fields names '{min(unknown)}', which is no property of the root object")
    names = {name for name, formulas in members if name in tail.fields or _is_marked(formulas)}
    if not names and tail.is_needed:
        names = {shape.names[-1] for shape in objects if shape.names}
        kinds = [kind for name, one in members if name in names for kind in values.solver.solve(one).shapes]
        is_last = not any(names.intersection(shape.names[:-1]) for shape in objects)
        if not (kinds and is_last) or not all(isinstance(kind, String) and not kind.languages for kind in kinds):
            raise GrammarError(
                "task_kind 'mixed' needs a tail: name relaxed_fields, mark a property x-relaxed, end the object with a "
                "string that has no enum, const, pattern or format, or set tail to 'text'"
            )
    fields = {name: formulas for name, formulas in members if name in names}
    for name, formulas in members:
        if name in fields and values.solver.solve(formulas).shapes != values.solver.solve(fields[name]).shapes:
            raise GrammarError(f"'{name}' cannot be relaxed: the schema's alternatives ask different things of it")
    return fields


def _is_marked(formulas: AllOf) -> bool:
    return any(isinstance(one.contents, dict) and one.contents.get("x-relaxed") is True for one in _schemas(formulas))


def _schemas(formulas: AllOf) -> Iterator[Schema]:
    """Yield the subschemas that all apply, following `$ref` and `allOf`."""
    schemas = [formula for formula in formulas if isinstance(formula, Schema)]
    seen = set(schemas)
    for schema in schemas:
        contents = schema.contents if isinstance(schema.contents, dict) else {}
        more = [schema.target("$ref", contents["$ref"])] if isinstance(contents.get("$ref"), str) else []
        if not (more and schema.spec_version.ref_hides_siblings) and isinstance(contents.get("allOf"), list):
            more += (schema.child("allOf", index) for index in range(len(contents["allOf"])))
        schemas += (one for one in dict.fromkeys(more) if one not in seen)
        seen.update(more)
        yield schema


def _constraints(formulas: AllOf) -> Iterator[tuple[str, str, Formula]]:
    """Yield each constraint's keyword, its place, and a formula for it alone."""
    yield from (("not", place_of((one,), ""), one) for one in formulas if not isinstance(one, Schema))
    for schema in _schemas(formulas):
        contents = schema.contents
        if not isinstance(contents, dict) or ("$ref" in contents and schema.spec_version.ref_hides_siblings):
            continue
        for keyword, value in contents.items():
            if keyword.startswith("unevaluated"):  # It depends on all of the others.
                yield keyword, schema.at(keyword), schema
            elif keyword in _KEYWORDS and not (keyword in _DRAFT4_FLAGS.values() and isinstance(value, bool)):
                yield keyword, schema.at(keyword), replace(schema, contents=_alone(contents, keyword))


def _alone(contents: dict[str, object], keyword: str) -> dict[str, object]:
    """Return a schema object that holds one keyword, and only what that needs to keep its meaning."""
    kept = {name: contents[name] for name in (keyword, *_KEYWORDS[keyword]) if name in contents}
    if isinstance(flag := contents.get(_DRAFT4_FLAGS.get(keyword, "")), bool):
        kept[_DRAFT4_FLAGS[keyword]] = flag
    # These keywords say where another one starts to apply. Only that is kept of them.
    if keyword == "items" and isinstance(prefix := contents.get("prefixItems"), list):
        kept["prefixItems"] = [True] * len(prefix)
    for name in ("properties", "patternProperties") if keyword == "additionalProperties" else ():
        if isinstance(named := contents.get(name), dict):
            kept[name] = dict.fromkeys(named, True)
    return kept


def _types(shapes: tuple[Shape, ...]) -> Leaf:
    types = dict.fromkeys(whole for shape in shapes for whole in _whole_type(shape))
    if Number() in types:
        types.pop(Number(integer=True), None)
    return Leaf(tuple(types))


def _whole_type(shape: Shape) -> tuple[Shape, ...]:
    match shape:
        case Constant(None):
            return (NULL,)
        case Constant(bool()):
            return TRUE, FALSE
        case Constant(int()) | Number(integer=True):
            return (Number(integer=True),)
    return (SHAPE_OF[type(shape.value)]() if isinstance(shape, Constant) else type(shape)(),)


def _loosened(shape: Object, types: dict[str, Leaf]) -> Object:
    own = {name: (leaf,) for name, leaf in types.items() if name in shape.names}
    every = tuple(members._replace(other_than=members.other_than.union(own)) for members in shape.every)
    return replace(shape, properties={**shape.properties, **own}, every=every)
