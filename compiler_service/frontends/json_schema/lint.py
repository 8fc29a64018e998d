"""Finds what looks like a constraint and is none: misspelt keywords, those of other dialects, and mere annotations.

Validators ignore all of these, and so does the compiler. Each warning says what to write instead.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

_CONSTRAINTS = frozenset(
    {"type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
    | {"$ref", "$dynamicRef", "$recursiveRef", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"properties", "required", "additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"}
    | {"items", "prefixItems", "additionalItems", "uniqueItems", "unevaluatedItems"}
    | {"minProperties", "maxProperties", "minItems", "maxItems", "contains", "minContains", "maxContains"}
    | {"minLength", "maxLength", "pattern", "format"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
_ANNOTATIONS = frozenset({"description", "title", "default", "examples", "$schema", "$id", "$defs", "definitions"})
_BOUNDS = {
    "object": ("minProperties", "maxProperties"),
    "array": ("minItems", "maxItems"),
    "string": ("minLength", "maxLength"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
}
# Which end each bound is, under JSON Schema's names and under those of other libraries.
_ENDS = {name.lower(): end for pair in _BOUNDS.values() for end, name in enumerate(pair)} | {
    prefix + noun: end for end, prefix in enumerate(("min", "max")) for noun in ("", "len", "size", "value", "count")
}
_SYNONYMS = {
    "choices": "enum",
    "constant": "const",
    "divisibleby": "multipleOf",
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple": "multipleOf",
    "regex": "pattern",
    "regexp": "pattern",
    "unique": "uniqueItems",
    "url": "uri",
}
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_EXTENSION_PREFIXES = ("x-", "_", "@")  # With these, an author says that a key is not meant for validators.
_LONGEST = 32  # No longer name is near a known one.


class SpellChecker:
    """Finds the name that was meant. Case and punctuation aside, it is one letter or one swap of two letters away."""

    def __init__(self, names: Collection[str]) -> None:
        self._exact = {_letters(name): name for name in sorted(names)}
        self._exact |= {other: name for other, name in _SYNONYMS.items() if _letters(name) in self._exact}
        # Many unrelated words are one letter from a short name, as `note` and `when` are.
        longer = (name for name in sorted(names) if len(name) > 4 or name in ("type", "enum"))
        self._near = {part: name for name in longer for part in _deletions(_letters(name))}

    def meant(self, name: str) -> str | None:
        letters = _letters(name[:_LONGEST])
        return self._exact.get(letters) or next(filter(None, map(self._near.get, _deletions(letters))), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _deletions(word: str) -> list[str]:
    return [word, *(word[:at] + word[at + 1 :] for at in range(len(word)))]


_KEYWORDS = SpellChecker(_CONSTRAINTS)


def lint(schema: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each keyword of one schema object that does not do what it seems to, with a warning."""
    declared = schema.get("type")
    types = [name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)]
    for keyword in schema:
        if keyword not in _ANNOTATIONS and (message := _warning(schema, keyword, types)):
            yield keyword, message


def lint_beside_ref(schema: Mapping[str, Any], spec_name: str) -> Iterator[tuple[str, str]]:
    """Yield each constraint that a `$ref` hides, with a warning.

    A `type` there is usual, and only repeats the target's.
    """
    for keyword in schema:
        if keyword in _CONSTRAINTS and keyword not in ("$ref", "type"):
            yield keyword, f"'{keyword}' is ignored beside '$ref' in {spec_name}: put the '$ref' in an 'allOf'"


def _warning(schema: Mapping[str, Any], keyword: str, types: list[str]) -> str | None:
    if keyword in _CONSTRAINTS:
        meant = _bound(keyword, types) if keyword.startswith(("min", "max")) else None
        if meant and meant not in schema and not any(keyword in _BOUNDS.get(name, ()) for name in types):
            return f"'{keyword}' does not apply to this type, and is ignored: write '{meant}'"
    elif keyword in ("nullable", "x-nullable"):
        if schema[keyword] is True and "null" not in types and not _CONSTRAINTS.isdisjoint(schema):
            hint = "add \"null\" to 'type'" if types and "enum" not in schema else 'use anyOf with {"type": "null"}'
            return f"'{keyword}' is OpenAPI's, and is ignored: to allow null, {hint}"
    elif keyword in ("contentEncoding", "contentMediaType", "contentSchema"):
        if schema.keys().isdisjoint(("pattern", "enum", "const")):
            pattern = f"the pattern {_BASE64}" if schema[keyword] == "base64" else "a pattern"
            return f"'{keyword}' is only an annotation, and is not enforced: add {pattern}"
    elif not keyword.startswith(_EXTENSION_PREFIXES):
        meant = _KEYWORDS.meant(keyword)
        meant = _bound(meant or keyword, types) or meant
        if meant and meant not in schema:
            return f"'{keyword}' is not a keyword, and is ignored: did you mean '{meant}'?"
    return None


def _bound(name: str, types: list[str]) -> str | None:
    """Return the keyword that a name such as `min_len` stands for, in the first of these types that has bounds."""
    end = _ENDS.get(_letters(name[:_LONGEST]))
    return None if end is None else next((_BOUNDS[one][end] for one in types if one in _BOUNDS), None)
