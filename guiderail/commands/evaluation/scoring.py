"""Judges each field of a reply against the value that its row expects."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NamedTuple

from guiderail.commands.evaluation.cells import TRUTHS
from guiderail.commands.evaluation.shapes import EACH, FieldPath, Shape
from guiderail.commands.fields import pointer_of
from guiderail.commands.results import Result

Outcome = Literal["right", "wrong", "missed", "invented", "failed"]
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")  # What autocorrection puts in.


class Mark(NamedTuple):
    """How one field of one reply did."""

    outcome: Outcome
    given: Any = None
    confidence: float | None = None
    is_closed: bool = False
    is_overruled: bool = False

    @property
    def is_right(self) -> bool:
        return self.outcome == "right"


def mark_fields(
    expected: Any, result: Result, fields: Iterable[FieldPath], shape: Shape, is_exact: bool
) -> dict[FieldPath, Mark]:
    """Mark those of the fields that a version's shape has."""
    fields = filter(shape.has, fields)
    if result.error:
        return dict.fromkeys(fields, Mark("failed"))
    output, marks = result.output if is_exact else _aligned(result.output, expected, shape), {}
    for path in fields:
        wanted, given = value_at(expected, path), value_at(output, path)
        outcome: Outcome = "missed" if is_empty(given) else "invented" if is_empty(wanted) else "wrong"
        steps = pointer_of(path).split("/")
        # What befell a list or an object bears on a field of it whose values may be missing for that reason.
        counts_outer = EACH in path or is_empty(given)
        confidences = (one for leaf, one in (result.confidence or {}).items() if _touches(leaf, steps, counts_outer))
        marks[path] = Mark(
            "right" if _is_same(wanted, given, shape.inside(path), is_exact) else outcome,
            given,
            min(confidences, default=None),
            any(_touches(pointer, steps, counts_outer) for pointer in result.closed_fields),
            any(_touches(one["field"], steps, counts_outer) for one in result.overruled_fields),
        )
    return marks


def value_at(value: Any, path: FieldPath) -> Any:
    """Return a field's value, or `None` if it is absent. A field of a list's items gives a list."""
    if path and isinstance(value, dict):
        return value_at(value.get(path[0]), path[1:])
    if path and isinstance(value, list) and path[0] == EACH:
        return [value_at(item, path[1:]) for item in value]
    return value


def is_empty(value: Any) -> bool:
    """Tell whether a value says nothing, as `null`, `""` and `[]` do, but not `0` or `false`."""
    if isinstance(value, dict | list):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and not value.strip())


def _touches(pointer: str, field: Sequence[str], counts_outer: bool) -> bool:
    """Tell whether a pointer leads to a field or into it, or to a value around it if that `counts_outer`."""
    steps = pointer.split("/")
    is_on_path = all(own in (step, EACH) for step, own in zip(steps, field, strict=False))
    is_root_object = not pointer and EACH not in field[1:2]  # It is around every field, and so tells of none.
    return is_on_path and (len(steps) >= len(field) or (counts_outer and not is_root_object))


def _is_same(wanted: Any, given: Any, shape: Shape, is_exact: bool) -> bool:
    if is_empty(wanted) or is_empty(given):
        return is_empty(wanted) and is_empty(given)
    if isinstance(wanted, dict) and isinstance(given, dict):
        return all(_is_same(wanted.get(name), given.get(name), shape.at(name), is_exact) for name in wanted | given)
    if isinstance(wanted, list) or isinstance(given, list):  # One version may have a list where the other has a value.
        wanted, given = (one if isinstance(one, list) else [one] for one in (wanted, given))
        item = shape.at(EACH) if "array" in shape.types else shape
        return len(wanted) == len(given) and all(
            _is_same(label, one, item, is_exact) for label, one in zip(wanted, given, strict=True)
        )
    if isinstance(wanted, str) and isinstance(given, str):
        if is_exact or shape.are_distinct(wanted, given):
            return unicodedata.normalize("NFC", wanted) == unicodedata.normalize("NFC", given.strip())
        return _folded(wanted) == _folded(given) or _is_same_time(wanted, given)
    wanted, given = _typed_like(wanted, given), _typed_like(given, wanted)
    return bool(wanted == given) and isinstance(wanted, bool) == isinstance(given, bool)


def _folded(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().translate(_TYPOGRAPHY).split()


def _is_same_time(wanted: str, given: str) -> bool:
    """Compare two ISO times. A label with no offset takes the reply's."""
    with suppress(ValueError):
        label, reply = datetime.fromisoformat(wanted), datetime.fromisoformat(given)
        return ":" in given and label.replace(tzinfo=label.tzinfo or reply.tzinfo) == reply
    return False


def _typed_like(value: Any, other: Any) -> Any:
    """Read a text as the number or boolean that it is compared with. A cell has no type, and versions may differ."""
    if isinstance(value, str):
        if isinstance(other, bool):
            return TRUTHS.get(value.strip().casefold(), value)
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _aligned(given: Any, wanted: Any, shape: Shape) -> Any:
    """Reorder a reply's lists, so that each item stands opposite the expected one that it is most like."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return {name: _aligned(member, wanted.get(name), shape.at(name)) for name, member in given.items()}
    if not (isinstance(given, list) and isinstance(wanted, list)) or shape.is_tuple or given == wanted:
        return given
    pairs = [
        (-_likeness(label, item := _aligned(one, label, shape.at(EACH)), shape.at(EACH)), place, index, item)
        for place, label in enumerate(wanted)
        for index, one in enumerate(given)
    ]
    placed, rest = {}, dict(enumerate(given))
    for _, place, index, item in sorted(pairs):
        if place not in placed and index in rest:
            placed[place] = item
            del rest[index]
    return [*(placed[place] for place in sorted(placed)), *rest.values()]


def _likeness(wanted: Any, given: Any, shape: Shape) -> int:
    """Count the values that two items share, less those that only the reply has."""
    if isinstance(wanted, dict) and isinstance(given, dict):
        invented = sum(not is_empty(member) for name, member in given.items() if name not in wanted)
        return sum(_likeness(wanted[name], given.get(name), shape.at(name)) for name in wanted) - invented
    return _is_same(wanted, given, shape, is_exact=False)
