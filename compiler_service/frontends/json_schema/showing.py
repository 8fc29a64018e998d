"""Writes a schema as a model is shown it: each reference is replaced by what it names, unless that encloses it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from compiler_service import limits
from compiler_service.errors import GrammarError
from compiler_service.frontends.json_schema import document
from compiler_service.frontends.json_schema.document import Schema
from guiderail_shared.grammar.source import DATA_KEYWORDS, NAMED_SCHEMAS

_REFERENCING_KEYWORDS = ("$defs", "definitions", "$schema", "$id", "$anchor")
_DATA = (*DATA_KEYWORDS, "dependentRequired")


def show(source: Any, references: Mapping[str, Any]) -> str:
    """Return the schema as JSON text, with its references inlined."""
    with limits.budget(limits.SHOWN):
        return json.dumps(_expanded(document.load(source, references), "", {}), ensure_ascii=False)


def _expanded(schema: Schema, pointer: str, around: Mapping[Schema, str]) -> Any:
    """Return a subschema with its references inlined.

    `pointer` is where it stands in the result, and `around` has that of each schema which encloses it.
    """
    if schema in around:
        return {"$ref": f"#{around[schema]}"}
    if not isinstance(contents := schema.contents, dict):
        return contents
    around = {**around, schema: pointer}

    def inner(value: Any, *path: str | int) -> Any:
        if isinstance(value, list):
            return [inner(item, *path, index) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return _copied(value)
        return _expanded(schema.child(*path), pointer + schema.at(*path).removeprefix(schema.pointer), around)

    shown, target = {}, None
    if isinstance(contents.get("$ref"), str):
        with suppress(GrammarError):  # The schema has compiled, so this stands under a keyword that means nothing.
            target = schema.target("$ref", contents["$ref"])
    if target:
        named = _expanded(target, pointer, around)
        shown = named if isinstance(named, dict) else {} if named else {"not": {}}
    for keyword, value in contents.items():
        limits.spend(len(keyword) + 4)
        if keyword in _REFERENCING_KEYWORDS or (keyword == "$ref" and target):
            continue
        if target and schema.spec_version.ref_hides_siblings and keyword not in ("title", "description"):
            continue
        if keyword in NAMED_SCHEMAS and isinstance(value, dict):
            members = {_copied(name): inner(member, keyword, name) for name, member in value.items()}
            shown[keyword] = {**shown.get(keyword, {}), **members}
        elif keyword == "required" and isinstance(value, list) and isinstance(named := shown.get(keyword), list):
            shown[keyword] = named + [name for name in _copied(value) if name not in named]
        else:
            shown[keyword] = _copied(value) if keyword in _DATA else inner(value, keyword)
    return shown


def _copied(value: Any) -> Any:
    limits.spend(len(str(value)))
    return value
