"""Reduces schemas to unions of shapes. `$ref`, `allOf`, `anyOf`, `enum` and their siblings are all one intersection."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from decimal import Decimal
from functools import reduce
from typing import Any

from compiler_service import limits
from compiler_service.errors import GrammarError, located
from compiler_service.json_schema.document import Schema
from compiler_service.json_schema.keywords import Keywords
from compiler_service.json_schema.shapes import ANYTHING, AllOf, Array, Constant, Number, Object, Shape, String, Typed
from compiler_service.regex.lower import pattern_dfa

Shapes = tuple[Shape, ...]

_SHAPE_OF = {dict: Object, list: Array, str: String, int: Number, float: Number, bool: Constant, type(None): Constant}
_UNENFORCED = ("oneOf", "not", "$dynamicRef", "$recursiveRef")


class Algebra:
    def __init__(self) -> None:
        self._read: dict[Schema, Shapes] = {}
        self._reading: list[Schema] = []
        self._merges = 0

    def shapes(self, schemas: AllOf) -> Shapes:
        """The values that all of the schemas accept."""
        shapes = reduce(self._intersection, map(self._shapes_of, schemas), ANYTHING)
        # Constants are checked only now: their members may lead back to a schema that was still being read.
        return tuple(shape for shape in shapes if not isinstance(shape, Constant) or self._admits(shape, shape.value))

    def _shapes_of(self, schema: Schema) -> Shapes:
        if schema not in self._read:
            if schema in self._reading:
                raise GrammarError("the schema refers to itself without describing a value", schema.pointer)
            with located(schema.pointer):
                self._reading.append(schema)
                limits.COMBINATOR_DEPTH.check(len(self._reading))
                self._read[schema] = reduce(self._intersection, self._conditions(schema), ANYTHING)
                self._reading.pop()
        return self._read[schema]

    def _conditions(self, schema: Schema) -> Iterator[Shapes]:
        """All that one schema asks, in the order of its text, since that order decides the order of keys."""
        contents = schema.contents
        if isinstance(contents, bool):
            yield ANYTHING if contents else ()
            return
        keywords = Keywords(schema)
        if "$ref" in contents and schema.ref_hides_siblings:
            yield self._shapes_of(schema.target(keywords.get("$ref", str)))
            return
        if "properties" not in contents:
            yield tuple(keywords.shapes())
        for keyword, value in contents.items():
            match keyword:
                case "properties":
                    yield tuple(keywords.shapes())
                case "$ref":
                    yield self._shapes_of(schema.target(keywords.get(keyword, str)))
                case "const":
                    yield (Constant(value),)
                case "enum":
                    yield tuple(map(Constant, keywords.get(keyword, list)))
                case "allOf":
                    yield from self._branches(schema, keywords, keyword)
                case "anyOf":
                    yield tuple(
                        dict.fromkeys(s for branch in self._branches(schema, keywords, keyword) for s in branch)
                    )
                case _ if keyword in _UNENFORCED or (keyword == "if" and contents.keys() & {"then", "else"}):
                    raise GrammarError(f"'{keyword}' is not supported", schema.at(keyword))

    def _branches(self, schema: Schema, keywords: Keywords, keyword: str) -> Iterator[Shapes]:
        if not (count := len(keywords.get(keyword, list))):
            raise keywords.invalid(keyword, "an array of at least one schema")
        return (self._shapes_of(schema.child(keyword, index)) for index in range(count))

    def _intersection(self, ours: Shapes, theirs: Shapes) -> Shapes:
        if ours is ANYTHING or theirs is ANYTHING:
            return theirs if ours is ANYTHING else ours
        by_type: dict[type, list[Any]] = defaultdict(list)
        by_value: dict[Hashable, list[Any]] = defaultdict(list)
        for shape in theirs:
            (by_value[_identity(shape.value)] if isinstance(shape, Constant) else by_type[type(shape)]).append(shape)
        met: list[Shape] = []
        for shape in ours:
            if isinstance(shape, Constant):
                met += (
                    Constant(shape.value, shape.within + other.within) for other in by_value[_identity(shape.value)]
                )
                met += (_narrowed(shape, other) for other in by_type[_SHAPE_OF[type(shape.value)]])
            else:
                met += (shape.meet(other) for other in by_type[type(shape)])
                constants = (other for others in by_value.values() for other in others)
                met += (_narrowed(other, shape) for other in constants if _SHAPE_OF[type(other.value)] is type(shape))
            limits.ALTERNATIVES.check(len(met))
        self._spend(len(met))
        return tuple(dict.fromkeys(met))

    def _admits(self, shape: Shape, value: Any) -> bool:
        match shape, value:
            case Constant(), _:
                return _identity(shape.value) == _identity(value) and all(self._admits(s, value) for s in shape.within)
            case Number(), int() | float() if not isinstance(value, bool):
                number = Decimal(repr(value))
                within = shape.floor.holds(number) and shape.negated_floor.holds(number.copy_negate())
                fits = within and (not shape.integer or number == number.to_integral_value())
            case String(), str():
                fits = shape.length.holds(len(value)) and all(pattern_dfa(p).matches(value) for p in shape.patterns)
            case Array(), list():
                items = (self._accepts(shape.item(index), item) for index, item in enumerate(value))
                fits = shape.count.holds(len(value)) and all(items)
            case Object(), dict():
                members = (self._accepts(shape.member(name), member) for name, member in value.items())
                fits = value.keys() >= set(shape.required) and all(members)
            case _:
                return False
        if fits:
            refuse_unenforced(shape)
        return fits

    def _accepts(self, schemas: AllOf, value: Any) -> bool:
        self._spend(1)
        return any(
            self._admits(shape, value) for shape in reduce(self._intersection, map(self._shapes_of, schemas), ANYTHING)
        )

    def _spend(self, merges: int) -> None:
        self._merges += merges
        limits.MERGES.check(self._merges)


def _narrowed(constant: Constant, shape: Typed) -> Constant:
    value = constant.value
    if isinstance(shape, Number) and shape.integer and isinstance(value, float) and value.is_integer():
        value = int(Decimal(repr(value)))
    return Constant(value, (*constant.within, shape))


def refuse_unenforced(shape: Typed) -> None:
    if shape.unenforced:
        raise GrammarError(f"{shape.unenforced.what} is not supported", shape.unenforced.pointer)


def _identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
    match value:
        case dict():
            return frozenset((name, _identity(member)) for name, member in value.items())
        case list():
            return "array", *map(_identity, value)
        case bool():
            return "boolean", value
        case float():
            return Decimal(repr(value))
    return value  # type: ignore[no-any-return]
