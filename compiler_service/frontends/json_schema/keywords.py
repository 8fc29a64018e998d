"""Reads the keywords of one schema object that constrain a single type, checking each value as it is read."""

from typing import Any

from compiler_service.errors import GrammarError, located
from compiler_service.frontends.json_schema.document import Schema
from compiler_service.frontends.json_schema.formats import FORMATS
from compiler_service.frontends.json_schema.lint import SpellChecker, lint, lint_beside_ref
from compiler_service.frontends.json_schema.shapes import (
    ALWAYS,
    FALSE,
    NEVER,
    NO_FLOOR,
    NULL,
    TRUE,
    AllOf,
    Array,
    Contains,
    Evaluated,
    Floor,
    Formula,
    Language,
    Leaf,
    Members,
    Not,
    Number,
    Object,
    Shape,
    Size,
    String,
    exact,
)
from compiler_service.frontends.regex.counted import pattern_piece
from compiler_service.rules.findings import Findings
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.source import escape_surrogates

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_KINDS: dict[type, str] = {dict: "an object", list: "an array", str: "a string", bool: "a boolean"}
_FORMAT_NAMES = SpellChecker(FORMATS)
# Without one of its own keywords, a type's shape need not be built.
_ANY_OBJECT, _ANY_ARRAY, _ANY_STRING = Object(), Array(), String()
_OBJECT_KEYWORDS = frozenset(
    {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"}
    | {"minProperties", "maxProperties"}
)
_ARRAY_KEYWORDS = frozenset({"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"})
_STRING_KEYWORDS = frozenset({"minLength", "maxLength", "pattern", "format"})


class Keywords:
    """The keywords of one schema object that its `SpecVersion` has. Making one warns of those that are ignored."""

    def __init__(self, schema: Schema, findings: Findings) -> None:
        assert isinstance(schema.contents, dict)
        self.schema = schema
        self.values = schema.contents
        self._findings = findings
        if unknown := schema.contents.keys() & schema.spec_version.later_keywords:
            self.values = {name: value for name, value in schema.contents.items() if name not in unknown}
            for name in sorted(unknown):
                message = f"'{name}' is not a keyword of {schema.spec_version.name}, and is ignored"
                findings.warn(schema.at(name), message)
        self.is_only_ref = "$ref" in self.values and schema.spec_version.ref_hides_siblings
        faults = lint_beside_ref(self.values, schema.spec_version.name) if self.is_only_ref else lint(self.values)
        for name, message in faults:
            findings.warn(schema.at(name), message)

    def leaf(self) -> Leaf:
        """Return the formula for `type` and the keywords of single types: the shapes of each type that is allowed."""
        types = self._types()
        patterns = {
            source: self._matching(source, "patternProperties", source)
            for source in self.get("patternProperties", dict)
        }
        array = self._array() if self._has(_ARRAY_KEYWORDS) else _ANY_ARRAY
        integer = "number" not in types
        by_type: dict[str, tuple[Shape, ...]] = {
            "object": (self._object(patterns) if self._has(_OBJECT_KEYWORDS) else _ANY_OBJECT,),
            "array": (array,),
            "string": (self._string() if self._has(_STRING_KEYWORDS) else _ANY_STRING,),
            "integer" if integer else "number": (self._number(integer=integer),),
            "boolean": (TRUE, FALSE),
            "null": (NULL,),
        }
        keys = [ALWAYS] if "additionalProperties" in self.values else patterns.values()
        items = [ALWAYS] if array.rest else self.subschema("contains") * self.schema.spec_version.contains_evaluates
        evaluated = Evaluated(
            frozenset(self.get("properties", dict)), frozenset(keys), len(array.prefix), frozenset(items)
        )
        return Leaf(tuple(shape for name, shapes in by_type.items() if name in types for shape in shapes), evaluated)

    def get(self, keyword: str, kind: type) -> Any:
        """Return a keyword's value, which must be of this kind, or an empty one if it is absent."""
        value = self.values[keyword] if keyword in self.values else kind()
        if not isinstance(value, kind):
            raise self.invalid(keyword, _KINDS[kind])
        if isinstance(value, str) and escape_surrogates(value) != value and keyword != "pattern":
            raise GrammarError(f"'{keyword}' holds a lone surrogate, which is not text", self.schema.at(keyword))
        return value

    def names(self, value: Any, keyword: str) -> tuple[str, ...]:
        """Check that a keyword's value is an array of strings, and return them without repeats."""
        if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
            raise self.invalid(keyword, "given as an array of strings")
        return tuple(dict.fromkeys(value))

    def subschema(self, keyword: str) -> AllOf:
        """Return the subschema under a keyword as formulas, of which there are none if it is absent."""
        return (self.schema.child(keyword),) if keyword in self.values else ()

    def invalid(self, keyword: str, expected: str) -> GrammarError:
        return GrammarError(f"'{keyword}' must be {expected}", self.schema.at(keyword))

    def _has(self, keywords: frozenset[str]) -> bool:
        return not keywords.isdisjoint(self.values)

    def _types(self) -> list[str]:
        value = self.values.get("type", list(_TYPES))
        types = value if isinstance(value, list) else [value]
        if not all(name in _TYPES for name in types):
            raise self.invalid("type", f"one of {', '.join(_TYPES)}, or an array of them")
        return types

    def _object(self, patterns: dict[str, Formula]) -> Object:
        child = self.schema.child
        properties = {name: (child("properties", name),) for name in self.get("properties", dict)}
        every = [
            Members((keys,), frozenset(), (child("patternProperties", source),)) for source, keys in patterns.items()
        ]
        if others := self.subschema("additionalProperties"):
            every.append(Members(tuple(Not((keys,)) for keys in patterns.values()), frozenset(properties), others))
        if names := self.subschema("propertyNames"):
            every.append(Members((Not(names),), frozenset(), (NEVER,)))
        required = self.names(self.values.get("required", []), "required")
        return Object(self._size("minProperties", "maxProperties"), properties, required, tuple(every))

    def _array(self) -> Array:
        old_tuple = isinstance(self.values.get("items"), list)
        if old_tuple and "prefixItems" in self.values:
            raise self.invalid("items", "a schema when it stands beside 'prefixItems'")
        first, rest = ("items", "additionalItems") if old_tuple else ("prefixItems", "items")
        prefix = tuple((self.schema.child(first, index),) for index in range(len(self.get(first, list))))
        contained = self.subschema("contains")
        contains = (Contains(contained, self._size("minContains", "maxContains", least=1)),) if contained else ()
        return Array(
            self._size("minItems", "maxItems"), prefix, self.subschema(rest), contains, self.get("uniqueItems", bool)
        )

    def _string(self) -> String:
        length, languages = self._size("minLength", "maxLength"), []
        if pattern := self.get("pattern", str):
            languages.append(self._pattern(pattern, "pattern"))
        if (name := self.get("format", str)) in FORMATS:
            languages.append(Language("format", name))
            if caveat := FORMATS[name].caveat:
                self._findings.warn(self.schema.at("format"), f"format '{name}' is narrowed: {caveat}")
            if longest := FORMATS[name].longest:
                length = length.meet(Size(0, longest))
        elif name:
            hint = f": did you mean '{meant}'?" if (meant := _FORMAT_NAMES.meant(name)) else ""
            message = f"format '{name}' is unknown, and is only an annotation{hint}"
            self._findings.warn(self.schema.at("format"), message)
        return String(length, tuple(languages))

    def _pattern(self, source: str, *path: str) -> Language:
        with located(self.schema.at(*path)):
            pattern_piece(source, False)
        if escape_surrogates(source) != source:
            self._findings.warn(self.schema.pointer, "a pattern holds a lone surrogate, which is never generated")
        return Language("pattern", source)

    def _matching(self, source: str, *path: str) -> Formula:
        return Leaf((String(languages=(self._pattern(source, *path),)),))

    def _number(self, *, integer: bool) -> Number:
        floors = self._floor("minimum", "exclusiveMinimum", 1), self._floor("maximum", "exclusiveMaximum", -1)
        if "multipleOf" not in self.values:
            return Number(integer, *floors)
        divisor = self.values["multipleOf"]
        if type(divisor) not in (int, float) or divisor <= 0:
            raise self.invalid("multipleOf", "a positive number")
        return Number(integer, *floors, (exact(divisor),))

    def _floor(self, inclusive: str, exclusive: str, sign: int) -> Floor:
        flag = self.values.get(exclusive)  # In draft 4 it is a boolean that qualifies the other keyword.
        bounds = {inclusive: flag} if isinstance(flag, bool) else {inclusive: False, exclusive: True}
        floor = NO_FLOOR
        for keyword, is_exclusive in bounds.items():
            if keyword in self.values:
                if type(self.values[keyword]) not in (int, float):
                    raise self.invalid(keyword, "a number")
                floor = max(floor, Floor(exact(sign * self.values[keyword]), is_exclusive))
        return floor

    def _size(self, lower: str, upper: str, least: int = 0) -> Size:
        sizes = {lower: self.values.get(lower, least), upper: self.values.get(upper, UNBOUNDED)}
        for keyword, size in sizes.items():
            if type(size) not in (int, float) or size < 0 or size % 1:
                raise self.invalid(keyword, "a non-negative integer")
        return Size(int(sizes[lower]), min(int(sizes[upper]), UNBOUNDED))
