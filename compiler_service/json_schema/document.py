"""Subschemas with their place in the document: pointer, draft, and the scope in which a `$ref` resolves.

Only the documents handed in can be referred to. Nothing is fetched.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT201909, DRAFT202012

from compiler_service import limits
from compiler_service.errors import GrammarError, located
from shared.validation import parse_json

_DRAFTS: dict[str, Specification[Any]] = {
    "draft-04": DRAFT4,
    "draft-06": DRAFT6,
    "draft-07": DRAFT7,
    "2019-09": DRAFT201909,
}
_MALFORMED = (AttributeError, TypeError, ValueError)  # What `referencing` raises on a document that is no schema.

Places = dict[int, tuple[str, Specification[Any]]]  # By the identity of each object and array: its pointer and draft.


@dataclass(frozen=True)
class Schema:
    """Two are equal if they stand in the same place."""

    pointer: str
    contents: dict[str, Any] | bool = field(compare=False)
    draft: Specification[Any] = field(compare=False)
    resolver: Any = field(compare=False)
    places: Places = field(compare=False)

    @property
    def ref_hides_siblings(self) -> bool:
        return self.draft in (DRAFT4, DRAFT6, DRAFT7)

    @property
    def has_prefix_items(self) -> bool:
        return self.draft is DRAFT202012

    def at(self, *path: str | int) -> str:
        return self.pointer + "".join(f"/{_escape(step)}" for step in path)

    def child(self, *path: str | int) -> "Schema":
        contents: Any = self.contents
        for step in path:
            contents = contents[step]
        pointer = self.at(*path)
        _check_is_schema(contents, pointer)
        try:
            resolver = self.resolver.in_subresource(self.draft.create_resource(contents))
        except _MALFORMED:
            resolver = self.resolver  # Its id is no URI, so it opens no scope.
        return Schema(pointer, contents, self.draft, resolver, self.places)

    def target(self, reference: str) -> "Schema":
        try:
            resolved = self.resolver.lookup(reference)
        except (Unresolvable, *_MALFORMED):
            reason = f"$ref {reference!r} names nothing in this schema, and other documents are never fetched"
            raise GrammarError(reason, self.at("$ref")) from None
        _check_is_schema(resolved.contents, self.at("$ref"))
        pointer, draft = self.places.get(id(resolved.contents), (self.at("$ref"), self.draft))
        return Schema(pointer, resolved.contents, draft, resolved.resolver, self.places)


def load(source: Any, references: Mapping[str, Any]) -> Schema:
    """The root. A place in another document has that document's URI as the first step of its pointer."""
    places: Places = {}
    resources = {}
    for uri, document in {"": source, **references}.items():
        pointer = f"/{_escape(uri)}" if uri else ""
        with located(pointer):
            contents = _as_json(document)
            _check_is_schema(contents, pointer)
            draft = _draft_of(contents)
            _index(contents, pointer, draft, places)
        resources[uri] = draft.create_resource(contents)
    root = resources.pop("")
    try:
        resolver = Registry().with_resources(resources.items()).resolver_with_root(root)
    except _MALFORMED:
        raise GrammarError("the schema's id is not a URI", "") from None
    return Schema("", root.contents, _draft_of(root.contents), resolver, places)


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


def _draft_of(contents: Any) -> Specification[Any]:
    dialect = str(contents.get("$schema")) if isinstance(contents, dict) else ""
    if any(f"draft-0{number}" in dialect for number in range(4)):
        raise GrammarError("drafts before 4 are not supported", "/$schema")
    return next((draft for name, draft in _DRAFTS.items() if name in dialect), DRAFT202012)


def _index(value: Any, pointer: str, draft: Specification[Any], places: Places, depth: int = 1) -> None:
    limits.JSON_DEPTH.check(depth)
    if isinstance(value, dict | list):
        places[id(value)] = pointer, draft
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list):
                _index(child, f"{pointer}/{_escape(step)}", draft, places, depth + 1)


def _check_is_schema(contents: Any, pointer: str) -> None:
    if not isinstance(contents, dict | bool):
        raise GrammarError("a schema must be an object or a boolean", pointer)


def _escape(step: str | int) -> str:
    return str(step).replace("~", "~0").replace("/", "~1")
