"""Shows what changed between two sources."""

import json
from difflib import unified_diff

from guiderail_shared.grammar.source import Source


def diff(old: Source, new: Source, old_name: str, new_name: str) -> list[str]:
    """Return the lines of a unified diff. It can be slow, so a worker runs it."""
    return list(unified_diff(_lines(old), _lines(new), old_name, new_name, lineterm=""))


def _lines(source: Source) -> list[str]:
    is_json = source.kind == "json_schema"
    return (json.dumps(source.parsed(), indent=2, ensure_ascii=False) if is_json else source.text).split("\n")
