"""Tells the type of an argument that is written raw, where the string "2" and the number 2 look the same.

The schema's outline mostly leaves one choice. If it leaves both, the value is the literal if that is valid, which the
same schema's grammar for JSON decides. So under `{"anyOf": [{"type": "string"}, {"minimum": 10}]}`, 2 is a string and
12 a number.
"""

import json
from functools import cached_property

from decode_service.frontend.request.parsing import Json
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.parser.earley import Parser
from guiderail_shared.unique_items.sets import ParseState, UniqueItems

# For each key, as a JSON string, the JSON that its value may stand for, best first.
Readings = dict[bytes, list[bytes]]
_Place = tuple[int, int, frozenset[int]]

AS_JSON = {"syntax": None, "whitespace": "flexible", "key_order": "any"}  # The options of that grammar.
_FIRST_BYTES = {"null": b"nN", "boolean": b"tTfF", "number": b"-0123456789", "array": b"[", "object": b"{"}


class ArgumentTypes:
    """The types of one tool's arguments. `snapshot` and `outline` are its schema's, compiled `AS_JSON`."""

    def __init__(self, snapshot: bytes, outline: str) -> None:
        self._snapshot, self._outline = snapshot, outline

    @property
    def is_union(self) -> bool:
        """Whether the type of one argument may hang on the others."""
        first, *others = self._entries[0]
        return bool(others) or "properties" not in first or "not" in first

    def kinds(self, key: bytes, first_byte: int) -> tuple[bool, bool]:
        """Tell whether a key's value that starts with this byte may be a string, and whether anything else."""
        name, types = json.loads(key), set[str]()
        for root in self._entries[0]:
            if not (indexes := root.get("properties", {}).get(name)):
                indexes, types = [], {"string", *_FIRST_BYTES}
            types.update(one["type"] for index in indexes for one in self._entries[index])
        is_literal = any(first_byte in _FIRST_BYTES[kind] for kind in types - {"string"})
        return "string" in types or not is_literal, is_literal

    def choose(self, readings: Readings) -> dict[bytes, bytes]:
        """Return the best reading of each value such that all are valid together. A union needs all of the values."""
        if all(len(texts) == 1 for texts in readings.values()):
            return {key: texts[0] for key, texts in readings.items()}
        reader, start = UniqueItems(self._parser), self._parser.start()
        beam = [(reader.read(ParseState(start.threads, start), b"{"), dict[bytes, bytes]())]
        for key, texts in readings.items():
            # Each alternative of the union keeps only its best readings, so the beam is no wider than the union.
            earlier, beam, places = beam, [], set[_Place]()
            for state, chosen, text in ((*entry, text) for entry in earlier for text in texts):
                after = reader.read(state, b"%s%s:%s " % (b"," * bool(chosen), key, text))
                if alive := _places(after) - places:
                    beam.append((after, chosen | {key: text}))
                    places |= alive
        valid = (chosen for state, chosen in beam if not self.is_union or reader.read(state, b"}").row.complete)
        return next(valid, {key: texts[-1] for key, texts in readings.items()})

    @cached_property
    def _parser(self) -> Parser:
        return Parser(Snapshot.from_bytes(self._snapshot).rules)

    @cached_property
    def _entries(self) -> list[list[Json]]:
        entries: list[list[Json]] = json.loads(self._outline or "[[{}]]")
        return entries


def _places(state: ParseState) -> set[_Place]:
    """Return each rule and node that a parse may be in, with its marks. One of those stands for a negation's key."""
    return {(*item.position[:2], item.position[3].marks) for item, *_ in state.threads}
