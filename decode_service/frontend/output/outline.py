"""Looks up what a schema says of a value, in the outline that the compiler has written of it."""

import json
from typing import Any

from decode_service.frontend.request.parsing import Json


class Outline:
    """Gives the keywords that may limit the value at a pointer. In a union, those of all its branches count."""

    def __init__(self, text: str) -> None:
        self._entries: list[list[Json]] = json.loads(text) if text else [[]]
        self._indexes: dict[str, list[int]] = {"": [0]}
        self._options: dict[tuple[int, ...], tuple[Any, ...]] = {}

    def alternatives(self, pointer: str) -> list[Json]:
        """Return the keywords of each form that the value may have."""
        return [limits for index in self._indexes_of(pointer) for limits in self._entries[index]]

    def options(self, pointer: str) -> tuple[Any, ...]:
        """List all that a value may be, or nothing unless those are a few constants. Like values get one object."""
        if (indexes := tuple(self._indexes_of(pointer))) not in self._options:
            forms = self.alternatives(pointer)
            values = (value for form in forms for value in form["values"]) if all("values" in f for f in forms) else ()
            self._options[indexes] = tuple({typed(value): value for value in values}.values())
        return self._options[indexes]

    def _indexes_of(self, pointer: str) -> list[int]:
        outer = ""
        for step in pointer.split("/")[1:]:
            if (inner := f"{outer}/{step}") not in self._indexes:
                name = step.replace("~1", "/").replace("~0", "~")
                around = (limits for index in self._indexes[outer] for limits in self._entries[index])
                self._indexes[inner] = [*dict.fromkeys(index for one in around for index in _child_entries(one, name))]
            outer = inner
        return self._indexes[pointer]


def typed(scalar: Any) -> tuple[bool, Any]:
    """Return a key under which 1 equals 1.0, but not true."""
    return isinstance(scalar, bool), scalar


def _child_entries(limits: Json, name: str) -> list[int]:
    """Return the indexes of the outline's entries for one property of an object, or one item of an array."""
    indexes: list[int] = []
    if "properties" in limits:
        indexes = limits["properties"].get(name, limits["additionalProperties"])
    elif "items" in limits and name.isdecimal() and len(name) < 10:
        indexes = limits["prefixItems"][int(name)] if int(name) < len(limits["prefixItems"]) else limits["items"]
    return indexes
