"""Shows what changed between two grammars: in their sources, and in the versions that their references name."""

import json
from difflib import unified_diff
from typing import NamedTuple

from guiderail_shared.grammar.source import Source


class Side(NamedTuple):
    """One of the two grammars of a diff."""

    name: str
    source: Source
    references: dict[str, str]  # The version for each declared name. A `registry:` URI is in the source.


def diff(old: Side, new: Side) -> list[str]:
    """Return the lines of a unified diff. It can be slow, so a worker runs it."""
    return list(unified_diff(_lines(old), _lines(new), old.name, new.name, lineterm=""))


def _lines(side: Side) -> list[str]:
    source = side.source
    text = json.dumps(source.parsed(), indent=2, ensure_ascii=False) if source.kind == "json_schema" else source.text
    return [*text.split("\n"), *(f"reference {name}: {target}" for name, target in sorted(side.references.items()))]
