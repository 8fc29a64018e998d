"""Puts the values of `--field` into a request, and words what a reply reports of its own fields."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from guiderail.commands.common import CommandError
from guiderail.http import Json

_OWN = ("messages", "stream", "n")  # A command sets these, and relies on them to read the reply.


def with_fields(body: Json, assignments: Sequence[str] | None) -> Json:
    """Add each `NAME=VALUE` to a request. A dot in the name leads into an object, and objects are merged."""
    for assignment in assignments or ():
        name, equals, text = assignment.partition("=")
        if not (equals and all(path := name.strip().split("."))):
            raise CommandError(f"--field takes NAME=VALUE, such as top_p=0.9, not '{assignment}'")
        if path[0] in _OWN:
            raise CommandError(f"--field cannot set {path[0]}: the command sets that itself")
        body = with_value(body, name.strip(), text, "--field ")
    return body


def with_value(body: Json, name: str, text: str, flag: str = "--") -> Json:
    """Merge in the value that `text` spells, at a dotted name. An error shows the name after `flag`."""
    value = _value(flag + name, text)
    for step in reversed(name.split(".")):
        value = {step: value}
    return dict(merged(body, value))


def overruled_text(overruled: Iterable[Json]) -> str:
    """List overruled fields for a person, as in `/title (maxLength), /count (maximum)`."""
    return ", ".join(f"{one['field'] or 'the whole value'} ({one['keyword']})" for one in overruled)


def pointer_of(path: Iterable[str]) -> str:
    """Write the keys that lead to a value as a JSON pointer."""
    return "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)


def least_confidence(confidence: Mapping[str, float] | None, pointer: str = "") -> float | None:
    """Return the least confidence of the values at or inside a pointer, or `None` if none has one."""
    inside = (one for leaf, one in (confidence or {}).items() if f"{leaf}/".startswith(f"{pointer}/"))
    return min(inside, default=None)


def _value(shown: str, text: str) -> Any:
    """Parse JSON, or else keep plain text. What starts as an object, a list or a quoted string has to be JSON."""
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise CommandError(f"{shown} is not valid JSON: {error}") from None
        return text


def merged(old: Any, new: Any) -> Any:
    """Return the new value, with those keys of the old objects that it does not set, at any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: merged(old.get(name), value) for name, value in new.items()}
    return new
