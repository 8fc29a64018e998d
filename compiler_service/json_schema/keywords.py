"""Reads the keywords of one schema object that constrain a single type, checking each value as it is read."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from compiler_service.errors import GrammarError, located
from compiler_service.json_schema.document import Schema
from compiler_service.json_schema.shapes import (
    FALSE,
    NO_FLOOR,
    NULL,
    TRUE,
    AllOf,
    Array,
    Floor,
    Number,
    Object,
    Shape,
    Size,
    String,
    Unenforced,
)
from compiler_service.regex.lower import pattern_dfa
from shared.bounds import UNBOUNDED

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_FORMATS = {
    *("date", "date-time", "duration", "time", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
# Keywords that are not enforced, each with the values under which it asks for nothing.
_ANY_SCHEMA: tuple[Any, ...] = (True, {})
_UNENFORCED: dict[str, dict[str, tuple[Any, ...]]] = {
    "number": {"multipleOf": ()},
    "array": {"uniqueItems": (False,), "contains": (), "unevaluatedItems": _ANY_SCHEMA},
    "object": {
        "patternProperties": ({},),
        "propertyNames": _ANY_SCHEMA,
        "minProperties": (0,),
        "maxProperties": (),
        "dependencies": ({},),
        "dependentRequired": ({},),
        "dependentSchemas": ({},),
        "unevaluatedProperties": _ANY_SCHEMA,
    },
}
_KINDS: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


class Keywords:
    def __init__(self, schema: Schema) -> None:
        assert isinstance(schema.contents, dict)
        self._schema = schema
        self._values = schema.contents

    def shapes(self) -> Iterator[Shape]:
        types = self._types()
        by_type: dict[str, Shape] = {"object": self._object(), "array": self._array(), "string": self._string()}
        number = self._number(integer="number" not in types)
        yield from (shape for name, shape in by_type.items() if name in types)
        if "number" in types or "integer" in types:
            yield number
        if "boolean" in types:
            yield from (TRUE, FALSE)
        if "null" in types:
            yield NULL

    def get(self, keyword: str, kind: type) -> Any:
        """The keyword's value, which must be of this kind; an empty one if it is absent."""
        value = self._values.get(keyword, kind())
        if not isinstance(value, kind):
            raise self.invalid(keyword, _KINDS[kind])
        return value

    def invalid(self, keyword: str, expected: str) -> GrammarError:
        return GrammarError(f"'{keyword}' must be {expected}", self._schema.at(keyword))

    def _types(self) -> list[str]:
        value = self._values.get("type", list(_TYPES))
        types = value if isinstance(value, list) else [value]
        if not all(name in _TYPES for name in types):
            raise self.invalid("type", f"one of {', '.join(_TYPES)}, or an array of them")
        return types

    def _object(self) -> Object:
        properties = {name: (self._schema.child("properties", name),) for name in self.get("properties", dict)}
        required = self.get("required", list)
        if not all(isinstance(name, str) for name in required):
            raise self.invalid("required", "an array of strings")
        others = self._subschema("additionalProperties")
        return Object(properties, tuple(dict.fromkeys(required)), others, self._unenforced("object"))

    def _array(self) -> Array:
        old_tuple = isinstance(self._values.get("items"), list)
        if old_tuple and "prefixItems" in self._values:
            raise self.invalid("items", "a schema when it stands beside 'prefixItems'")
        first, rest = ("items", "additionalItems") if old_tuple else ("prefixItems", "items")
        indexes = range(len(self.get(first, list)))
        prefix: tuple[AllOf, ...] = tuple((self._schema.child(first, index),) for index in indexes)
        others = self._subschema(rest)
        if not old_tuple and not self._schema.has_prefix_items:  # There, `items` holds for the first items too.
            prefix = tuple(item + others for item in prefix)
        return Array(self._size("minItems", "maxItems"), prefix, others, self._unenforced("array"))

    def _string(self) -> String:
        if pattern := self.get("pattern", str):
            with located(self._schema.at("pattern")):
                pattern_dfa(pattern)
        name = self.get("format", str)
        unenforced = Unenforced(f"'format': '{name}'", self._schema.at("format")) if name in _FORMATS else None
        return String(self._size("minLength", "maxLength"), (pattern,) if pattern else (), unenforced)

    def _number(self, *, integer: bool) -> Number:
        floors = self._floor("minimum", "exclusiveMinimum", 1), self._floor("maximum", "exclusiveMaximum", -1)
        return Number(integer, *floors, self._unenforced("number"))

    def _floor(self, inclusive: str, exclusive: str, sign: int) -> Floor:
        flag = self._values.get(exclusive)  # In draft 4 it is a boolean that qualifies the other keyword.
        bounds = {inclusive: flag} if isinstance(flag, bool) else {inclusive: False, exclusive: True}
        floors = [NO_FLOOR]
        for keyword, is_exclusive in bounds.items():
            if keyword in self._values:
                if type(self._values[keyword]) not in (int, float):
                    raise self.invalid(keyword, "a number")
                floors.append(Floor(Decimal(repr(sign * self._values[keyword])), is_exclusive))
        return max(floors)

    def _size(self, lower: str, upper: str) -> Size:
        sizes = {lower: self._values.get(lower, 0), upper: self._values.get(upper, UNBOUNDED)}
        for keyword, size in sizes.items():
            if type(size) not in (int, float) or size < 0 or size % 1:
                raise self.invalid(keyword, "a non-negative integer")
        return Size(int(sizes[lower]), min(int(sizes[upper]), UNBOUNDED))

    def _subschema(self, keyword: str) -> AllOf:
        return (self._schema.child(keyword),) if keyword in self._values else ()

    def _unenforced(self, type_name: str) -> Unenforced | None:
        for keyword, harmless in _UNENFORCED[type_name].items():
            if keyword in self._values and self._values[keyword] not in harmless:
                return Unenforced(f"'{keyword}'", self._schema.at(keyword))
        return None
