"""Subschemas with their place in the document: pointer, draft, and the scope in which a `$ref` resolves.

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
    """There is one for each place, or where references are dynamic, one for each scope in which a place is reached."""

    pointer: str
    contents: dict[str, Any] | bool
    draft: SpecVersion
    resolver: Any
    document: "_Document"

    def at(self, *path: str | int) -> str:
        return self.pointer + "".join([f"/{_escape(step)}" for step in path])

    def child(self, *path: str | int) -> "Schema":
        contents: Any = self.contents
        for step in path:
            contents = contents[step]
        resolver = self.resolver
        if isinstance(contents, dict) and ("$id" in contents or "id" in contents):
            with suppress(*MALFORMED):  # An id that is no URI opens no scope.
                resolver = resolver.in_subresource(self.draft.specification.create_resource(contents))
        return self.document.schema(contents, self.at(*path), self.draft, resolver)

    def target(self, keyword: str, reference: str) -> "Schema":
        try:
            if keyword == "$recursiveRef":
                found = lookup_recursive_ref(self.resolver)
            else:
                found = self.document.look_up(self.resolver, reference)
        except (Unresolvable, LookupError, *MALFORMED):
            reason = f"{keyword} {reference!r} names nothing in this schema, and other documents are never fetched"
            raise GrammarError(reason, self.at(keyword)) from None
        return self.document.schema(found.contents, self.at(keyword), self.draft, found.resolver)


class _Document:
    def __init__(self) -> None:
        self._places: dict[int, tuple[str, SpecVersion, str]] = {}  # By each object's identity: pointer, draft and URI.
        self._schemas: dict[object, Schema] = {}
        self._is_dynamic = False
        self._library: Library | None = None

    def index(self, uri: str, value: Any, pointer: str, draft: SpecVersion, depth: int = 1) -> None:
        limits.JSON_DEPTH.check(depth)
        if isinstance(value, dict):
            if "$schema" in value and (depth == 1 or "$id" in value):
                draft = _draft_of(value, pointer, draft)
            self._places[id(value)] = pointer, draft, uri
            self._is_dynamic |= "$dynamicAnchor" in value or "$recursiveAnchor" in value
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list):
                self.index(uri, child, f"{pointer}/{_escape(step)}", draft, depth + 1)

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

    def schema(self, contents: Any, pointer: str, draft: SpecVersion, resolver: Any) -> Schema:
        """The pointer and draft are used unless the contents are known to stand elsewhere."""
        if not isinstance(contents, dict | bool):
            raise GrammarError("a schema must be an object or a boolean", pointer)
        pointer, draft, _ = self._places.get(id(contents), (pointer, draft, ""))
        scope = [uri for uri, _ in resolver.dynamic_scope()] if self._is_dynamic else []
        key = pointer, id(contents), *dict.fromkeys(reversed(scope))
        if key not in self._schemas:
            self._schemas[key] = Schema(pointer, contents, draft, resolver, self)
        return self._schemas[key]


def load(source: Any, references: Mapping[str, Any]) -> Schema:
    """The root. A place in another document has that document's URI as the first step of its pointer."""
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
    """What references are relative to, in a document that is handed in under this URI."""
    return base_of(uri, _resource(contents, ""))


def _resource(contents: Any, pointer: str) -> Resource[Any]:
    draft = _draft_of(contents, pointer, _LATEST) if isinstance(contents, dict) else _LATEST
    return draft.specification.create_resource(contents)


def _as_json(document: Any) -> Any:
    """A copy made of JSON's own types, in which no object stands twice."""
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


def _draft_of(contents: dict[str, Any], pointer: str, default: SpecVersion) -> SpecVersion:
    dialect = contents.get("$schema")
    if not isinstance(dialect, str):
        return default
    if any(f"draft-0{number}" in dialect for number in range(4)):
        raise GrammarError("drafts before 4 are not supported", f"{pointer}/$schema")
    return next((draft for draft in _SPEC_VERSIONS if draft.name in dialect), default)


def _escape(step: str | int) -> str:
    return str(step).replace("~", "~0").replace("/", "~1")
