"""Tells what JSON Schemas say of one place in a reply: its types, its options and its members.

It is no validator. It knows enough to read a cell as a value, and to tell which fields a version has. A shape is
unfolded only where it is asked, so a schema may refer to itself.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

from guiderail.commands.common import CommandError
from guiderail.http import Json

FieldPath = tuple[str, ...]
EACH = "*"  # The step of a path that leads into every item of a list.

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}


class _Part(NamedTuple):
    """A subschema, and the resolver of its references."""

    schema: Json
    resolver: Any


class Shape:
    """All the subschemas that bear on one place, whether they are alternatives or hold together."""

    def __init__(self, parts: Iterable[_Part]) -> None:
        self._parts, self._members = list(parts), dict[str, Shape]()

    @classmethod
    def of(cls, text: str | None, fetch: Callable[[str], str | None]) -> "Shape":
        """Read a schema, or with `None` stand for plain text. `fetch` gives the text of a registered version."""
        from referencing import Registry  # It takes long to import.
        from referencing.jsonschema import DRAFT202012

        @cache
        def retrieve(uri: str) -> Any:
            found = fetch(uri.removeprefix("registry:")) if uri.startswith("registry:") else None
            return DRAFT202012.create_resource(json.loads(found or "{}"))

        try:
            schema = {"type": "string"} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CommandError(f"the schema is not valid JSON: {error}") from None
        schema = schema if isinstance(schema, dict) else {}
        registry: Any = Registry(retrieve=retrieve)  # type: ignore[call-arg]
        return cls(_unfolded(schema, registry.resolver_with_root(DRAFT202012.create_resource(schema)), set()))

    @classmethod
    def either(cls, shapes: Iterable["Shape"]) -> "Shape":
        return cls(part for shape in shapes for part in shape._parts)

    @cached_property
    def options(self) -> list[Any]:
        """The values of its `enum` or `const`."""
        return [one for enum in self._values("enum", list) for one in enum] + self._values("const", object)

    @cached_property
    def types(self) -> set[str]:
        """The names of its JSON types, or none if the schema does not say."""
        named = {*self._values("type", str), *(str(one) for names in self._values("type", list) for one in names)}
        named |= {kind for keyword, kind in _IMPLIED.items() if self._values(keyword, object)}
        return named | {_TYPES.get(type(option), "null") for option in self.options}

    @cached_property
    def formats(self) -> set[str]:
        return set(self._values("format", str))

    @cached_property
    def names(self) -> list[str]:
        """The properties that it declares."""
        return list(dict.fromkeys(name for properties in self._values("properties", dict) for name in properties))

    @property
    def is_open(self) -> bool:
        """Whether it may be an object, but declares no property."""
        return not self.names and (not self.types or "object" in self.types)

    @cached_property
    def is_free_text(self) -> bool:
        """Whether it may be a string that no options or format bind."""
        free = (part for part in self._parts if not part.schema.keys() & {"enum", "const", "format"})
        return not self.types or "string" in Shape(free).types

    @property
    def is_tuple(self) -> bool:
        """Whether it is a list in which each position has its own meaning."""
        return bool(self._values("prefixItems", list) or self._values("items", list))

    def are_distinct(self, first: str, second: str) -> bool:
        """Tell whether one subschema lists two texts as different options, as it may `mW` and `MW`."""
        return first != second and any(first in enum and second in enum for enum in self._values("enum", list))

    def name_like(self, typed: str) -> str | None:
        """Find the property that a column stands for, as `Due date` does for `due_date`."""
        return typed if typed in self.names else next((one for one in self.names if _plain(one) == _plain(typed)), None)

    def at(self, step: str) -> "Shape":
        """Return the shape of a property, or of a list's items."""
        if step not in self._members:
            seen, parts = set[int](), list[_Part]()
            for schema, resolver in self._parts:
                for member in _members_of(schema, step):
                    parts += _unfolded(member, resolver, seen)
            self._members[step] = Shape(parts)
        return self._members[step]

    def inside(self, path: FieldPath) -> "Shape":
        """Return the shape at the end of a path, in which a step into a list may be an item's number."""
        return self.at(EACH if "array" in self.types else path[0]).inside(path[1:]) if path else self

    def has(self, path: FieldPath) -> bool:
        """Tell whether a reply can have a field."""
        if not path or self.is_open:
            return True
        return ("array" in self.types if path[0] == EACH else path[0] in self.names) and self.at(path[0]).has(path[1:])

    def may_be_empty(self, path: FieldPath) -> bool:
        """Tell whether a reply can leave a field out, or make it `null` or empty."""
        if "null" in self.types or not self.types:
            return True
        if not path:
            if self.options:
                return "" in self.options
            is_bound = self.formats or self._values("pattern", str) or any(self._values("minLength", int))
            is_free = "string" in self.types and not is_bound
            has_items = any(self._values("minItems", int))
            return is_free or "object" in self.types or ("array" in self.types and not has_items)
        owners = [schema for schema, _ in self._parts if "properties" in schema]
        is_required = bool(owners) and all(path[0] in (schema.get("required") or ()) for schema in owners)
        return not is_required or self.at(path[0]).may_be_empty(path[1:])

    def _values(self, keyword: str, kind: type) -> list[Any]:
        return [schema[keyword] for schema, _ in self._parts if keyword in schema and isinstance(schema[keyword], kind)]


def _plain(name: str) -> str:
    """Strip a name of its case, and of what parts its words."""
    return re.sub(r"[\s_-]", "", name.casefold())


def _members_of(schema: Json, step: str) -> Sequence[Any]:
    match schema:
        case {"prefixItems": list(items)} | {"items": list(items)} if step == EACH:
            return items
        case {"items": item} if step == EACH:
            return [item]
        case {"properties": dict(properties)} if step in properties:
            return [properties[step]]
    return [schema.get("additionalProperties")]


def _unfolded(schema: Any, resolver: Any, seen: set[int]) -> Iterator[_Part]:
    """Yield a subschema, and those that it refers to or combines."""
    from referencing.exceptions import Unresolvable

    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield _Part(schema, resolver)
    if isinstance(reference := schema.get("$ref"), str):
        with suppress(Unresolvable):  # The place may then hold anything, and the server says if that is a mistake.
            found = resolver.lookup(reference)
            yield from _unfolded(found.contents, found.resolver, seen)
    lists = (schema.get(keyword) for keyword in ("allOf", "anyOf", "oneOf"))
    for branch in (*(one for own in lists if isinstance(own, list) for one in own), *map(schema.get, ("then", "else"))):
        yield from _unfolded(branch, resolver, seen)
