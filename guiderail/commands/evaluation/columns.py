"""Finds the columns that hold expected values, and puts a row's cells together as the reply that it expects."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from guiderail.commands.common import CommandError
from guiderail.commands.evaluation.scoring import is_empty
from guiderail.commands.evaluation.shapes import EACH, FieldPath, Shape

USUAL_COLUMN = "expected"
_STEP = re.compile(r"\]?[./\[]|\]\Z")  # What parts `items.0.name`, `/items/0/name` or `items[0].name`.


def label_columns(names: Sequence[str], column: str | None, shape: Shape) -> dict[str, FieldPath]:
    """Map each column that holds expected values to its place in a reply, the outermost first."""
    if (own := column and shape.name_like(column)) and (same := [one for one in names if shape.name_like(one) == own]):
        return dict.fromkeys(same, (own,))
    prefix, found = re.compile(re.escape(column or USUAL_COLUMN) + r"(\Z|[./_ ]+)", re.IGNORECASE), {}
    for name in names:
        if start := prefix.match(name):
            found[name] = path_of(name[start.end() :], shape, is_known=True)
    if column and not found:
        raise CommandError(f"no column is named '{column}'; there are {listed(names)}")
    if not column and not any(path is not None and not shape.name_like(name) for name, path in found.items()):
        found = {name: path_of(name, shape, is_known=False) or None for name in names}
    paths = {name: path for name, path in found.items() if path is not None}
    if starred := [name for name, path in paths.items() if EACH in path]:
        raise CommandError(f"the column '{starred[0]}' needs an item's number for its {EACH}; or give the list as JSON")
    return dict(sorted(paths.items(), key=lambda item: len(item[1])))


def path_of(name: str, shape: Shape, is_known: bool) -> FieldPath | None:
    """Follow a column's name into a shape. Only one that `is_known` to hold labels may name an undeclared member."""
    if not name:
        return ()
    if whole := shape.name_like(name):  # A property may have a dot in its own name.
        return (whole,)
    first, rest = [*_STEP.split(name.removeprefix("/"), maxsplit=1), ""][:2]
    if "array" in shape.types and (first.isdecimal() or first == EACH):
        step, inner = first, shape.at(EACH)
    elif found := shape.name_like(first.replace("~1", "/").replace("~0", "~")) or (
        is_known and shape.is_open and first
    ):
        step, inner = found, shape.at(found)
    else:
        return None
    path = path_of(rest, inner, is_known=True)
    return None if path is None else (step, *path)


def document_of(values: Iterable[tuple[FieldPath, Any]], shape: Shape) -> Any:
    """Put each value at its path. A later one replaces what an earlier one had there."""
    document = None
    for path, value in values:
        document = _with_value(document, shape, path, value)
    return _with_lists(document)


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


class _Items(dict[str, Any]):
    """The items of a list by their numbers, while columns such as `items.0.name` fill it."""


def _with_value(document: Any, shape: Shape, path: FieldPath, value: Any) -> Any:
    if not path:
        return value
    if "array" in shape.types:
        known = {str(index): item for index, item in enumerate(document)} if isinstance(document, list) else {}
        items = document if isinstance(document, _Items) else _Items(known)
        items[path[0]] = _with_value(items.get(path[0]), shape.at(EACH), path[1:], value)
        return items
    members = document if isinstance(document, dict) else {}
    return members | {path[0]: _with_value(members.get(path[0]), shape.at(path[0]), path[1:], value)}


def _with_lists(value: Any) -> Any:
    if isinstance(value, _Items):
        return [_with_lists(value[key]) for key in sorted(value, key=lambda n: n.zfill(9)) if not is_empty(value[key])]
    return {key: _with_lists(member) for key, member in value.items()} if isinstance(value, dict) else value
