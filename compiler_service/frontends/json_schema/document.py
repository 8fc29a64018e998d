"""Locates subschemas in their document: each has a pointer, a `SpecVersion`, and a scope in which `$ref` resolves.

Only the documents handed in can be referred to. Nothing is fetched.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from referencing import Registry, Resource, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT201909, DRAFT202012, lookup_recursive_ref

from compiler_service import limits
from compiler_service.errors import GrammarError, located
from compiler_service.frontends.json_schema.library import MALFORMED, Library, base_of
from guiderail_shared.runtime.validation import parse_json


class SpecVersion(NamedTuple):
    """A draft of the JSON Schema specification, such as 2020-12, with what sets it apart from the others."""

    name: str
    specification: Specification[Any]
    later_keywords: frozenset[str]  # Those that only later drafts have. Validators ignore them.
    ref_hides_siblings: bool = False
    contains_evaluates: bool = False


_SINCE_2020 = frozenset({"prefixItems", "$dynamicRef"})
_SINCE_2019 = _SINCE_2020 | {"dependentRequired", "dependentSchemas", "minContains", "maxContains", "$recursiveRef"}
_SINCE_2019 |= {"unevaluatedItems", "unevaluatedProperties"}
_SINCE_7 = _SINCE_2019 | {"if", "then", "else"}
_LATEST = SpecVersion("2020-12", DRAFT202012, frozenset(), contains_evaluates=True)
_SPEC_VERSIONS = (
    SpecVersion("draft-04", DRAFT4, _SINCE_7 | {"const", "contains", "propertyNames"}, ref_hides_siblings=True),
    SpecVersion("draft-06", DRAFT6, _SINCE_7, ref_hides_siblings=True),
    SpecVersion("draft-07", DRAFT7, _SINCE_2019, ref_hides_siblings=True),
    SpecVersion("2019-09", DRAFT201909, _SINCE_2020),
    _LATEST,
)


@dataclass(frozen=True, eq=False)
class Schema:
    """A subschema at its place in a document.

    There is one for each place, or where references are dynamic, one for each scope in which a place is reached.
    """

    pointer: str
    contents: dict[str, Any] | bool
    spec_version: SpecVersion
    resolver: Any
    document: "_Document"

    def at(self, *path: str | int) -> str:
        """Return the JSON pointer of something inside this subschema."""
        return self.pointer + "".join([f"/{_escape(step)}" for step in path])

    def child(self, *path: str | int) -> "Schema":
        contents: Any = self.contents
        for step in path:
            contents = contents[step]
        resolver = self.resolver
        if isinstance(contents, dict) and ("$id" in contents or "id" in contents):
            with suppress(*MALFORMED):  # An id that is no URI opens no scope.
                resolver = resolver.in_subresource(self.spec_version.specification.create_resource(contents))
        return self.document.schema(contents, self.at(*path), self.spec_version, resolver)

    def target(self, keyword: str, reference: str) -> "Schema":
        """Return the subschema that a `$ref`, `$dynamicRef` or `$recursiveRef` here names."""
        try:
            if keyword == "$recursiveRef":
                found = lookup_recursive_ref(self.resolver)
            else:
                found = self.document.look_up(self.resolver, reference)
        except (Unresolvable, LookupError, *MALFORMED):
            reason = f"{keyword} {reference!r} names nothing in this schema, and other documents are never fetched"
            raise GrammarError(reason, self.at(keyword)) from None
        return self.document.schema(found.contents, self.at(keyword), self.spec_version, found.resolver)


class _Document:
    """Indexes the places in a schema and in the documents that come with it, and makes each `Schema` once."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[str, SpecVersion, str]] = {}  # Pointer, version and URI, by each object's id.
        self._schemas: dict[object, Schema] = {}
        self._is_dynamic = False
        self._library: Library | None = None

    def index(self, uri: str, value: Any, pointer: str, spec_version: SpecVersion, depth: int = 1) -> None:
        limits.JSON_DEPTH.check(depth)
        if isinstance(value, dict):
            if "$schema" in value and (depth == 1 or "$id" in value):
                spec_version = _spec_version_of(value, pointer, spec_version)
            self._places[id(value)] = pointer, spec_version, uri
            self._is_dynamic |= "$dynamicAnchor" in value or "$recursiveAnchor" in value
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list):
                self.index(uri, child, f"{pointer}/{_escape(step)}", spec_version, depth + 1)

    def root_resolver(self, resources: Mapping[str, Resource[Any]]) -> Any:
        if len(resources) == 1:  # Most schemas stand alone, and need not be searched for ids unless they use one.
            root, registry = resources[""], Registry[Any]()
            return registry.resolver_with_root(root) if isinstance(root.contents, dict) else registry.resolver()
        self._library = Library(resources)
        if self._is_dynamic and (contested := self._library.contested):
            raise GrammarError(f"two schemas have the id '{contested[0]}', which makes dynamic anchors ambiguous", "")
        return self._library.root_resolver()

    def look_up(self, resolver: Any, reference: str) -> Any:
        address, _, fragment = reference.partition("#")
        if self._library and address and (place := self._places.get(id((found := resolver.lookup(address)).contents))):
            return self._library.enter(place[2], found).lookup(f"#{fragment}")
        return resolver.lookup(reference)

    def schema(self, contents: Any, pointer: str, spec_version: SpecVersion, resolver: Any) -> Schema:
        """Return the `Schema` for some contents.

        `pointer` and `spec_version` are used unless the contents are known to stand elsewhere.
        """
        if not isinstance(contents, dict | bool):
            raise GrammarError("a schema must be an object or a boolean", pointer)
        pointer, spec_version, _ = self._places.get(id(contents), (pointer, spec_version, ""))
        scope = [uri for uri, _ in resolver.dynamic_scope()] if self._is_dynamic else []
        key = pointer, id(contents), *dict.fromkeys(reversed(scope))
        if key not in self._schemas:
            self._schemas[key] = Schema(pointer, contents, spec_version, resolver, self)
        return self._schemas[key]


def load(source: Any, references: Mapping[str, Any]) -> Schema:
    """Index a schema and the documents that it may refer to, and return its root.

    A place in another document has that document's URI as the first step of its pointer.
    """
    document, resources = _Document(), {}
    for uri, contents in {"": source, **references}.items():
        pointer = f"/{_escape(uri)}" if uri else ""
        with located(pointer):
            contents = _as_json(contents)
            if isinstance(contents, dict):
                document.index(uri, contents, pointer, _LATEST)
        resources[uri] = _resource(contents, pointer)
    try:
        resolver = document.root_resolver(resources)
    except GrammarError:
        raise
    except MALFORMED:
        raise GrammarError("the schema's id is not a URI", "") from None
    return document.schema(resources[""].contents, "", _LATEST, resolver)


def base_uri(uri: str, contents: Any) -> str:
    """Return the URI that references are relative to, in a document that is handed in under `uri`."""
    return base_of(uri, _resource(contents, ""))


def _resource(contents: Any, pointer: str) -> Resource[Any]:
    spec_version = _spec_version_of(contents, pointer, _LATEST) if isinstance(contents, dict) else _LATEST
    return spec_version.specification.create_resource(contents)


def _as_json(document: Any) -> Any:
    """Return a copy made of JSON's own types, in which no object stands twice."""
    try:
        text = json.dumps(document, allow_nan=False, default=_plain_number)
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the schema is not JSON: {error}") from None
    limits.SOURCE.check(len(text))
    return parse_json(text)


def _plain_number(value: Any) -> int | float:
    if isinstance(value, Decimal) and value.is_finite():
        for number in (int(value), float(value)):
            if Decimal(repr(number)) == value:
                return number
    raise TypeError(f"{value!r} is not a JSON value that can be held exactly")


def _spec_version_of(contents: dict[str, Any], pointer: str, default: SpecVersion) -> SpecVersion:
    dialect = contents.get("$schema")
    if not isinstance(dialect, str):
        return default
    if any(f"draft-0{number}" in dialect for number in range(4)):
        raise GrammarError("drafts before 4 are not supported", f"{pointer}/$schema")
    return next((spec_version for spec_version in _SPEC_VERSIONS if spec_version.name in dialect), default)


def _escape(step: str | int) -> str:
    return str(step).replace("~", "~0").replace("/", "~1")
