"""Compiles a `%json` value with the JSON Schema front end."""

import json
from typing import Any

from compiler_service.errors import GrammarError, describe_location
from compiler_service.frontends.cfg.tree import Node
from compiler_service.frontends.json_schema.lower import lower_schema
from compiler_service.frontends.sources import read_content
from compiler_service.rules.builder import Builder
from compiler_service.rules.findings import Findings
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.grammar.source import CompileOptions, Whitespace

_LAYOUTS: dict[tuple[str, str], Whitespace] = {(",", ":"): "compact", (", ", ": "): "spaced"}
_LOOSENING = ("lenient", "coerce_one_of")  # They let llguidance pass over what is enforced here.
_OPTIONS = ("whitespace_flexible", "item_separator", "key_separator", *_LOOSENING)


def lower_json(node: Node, options: CompileOptions, findings: Findings) -> Snapshot:
    """Compile a `%json` node to a snapshot of its own. Its errors and findings are reported at the node's place."""
    builder, place = Builder(), node.place or (1, 1)
    try:
        schema = json.loads(read_content(node.text, "JSON").text)
        given = schema.pop("x-guidance", {}) if isinstance(schema, dict) else {}
        style = {"whitespace": _whitespace(given) or options.whitespace, "tail": None}
        snapshot = lower_schema(builder, schema, options.model_copy(update=style), {})
    except GrammarError as error:
        inside = "" if error.pointer is None else f" at {describe_location(error.pointer)}"
        raise GrammarError(f"in %json{inside}, {error.reason}", place) from None
    for found, note in ((builder.findings.warnings, findings.warn), (builder.findings.wide, findings.advise)):
        for finding in found:
            note(place, f"in %json at {finding.place}, {finding.message}")
    return snapshot


def _whitespace(given: Any) -> Whitespace | None:
    """Return the layout that `x-guidance` asks for, if it asks for one."""
    if not isinstance(given, dict):
        raise GrammarError("x-guidance must be an object")
    if unknown := [name for name, value in given.items() if name not in _OPTIONS and value is not None]:
        raise GrammarError(f"the option {unknown[0]} of x-guidance is not supported")
    if given.keys().isdisjoint(_OPTIONS[:3]):
        return None
    layout = _LAYOUTS.get((str(given.get("item_separator", ",")), str(given.get("key_separator", ":"))))
    if layout is None:
        raise GrammarError('the item_separator and key_separator of x-guidance must be "," and ":", or ", " and ": "')
    return "flexible" if layout == "compact" and given.get("whitespace_flexible", True) else layout
