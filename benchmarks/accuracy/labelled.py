"""Makes cases of labelled tool calls and slots. docs/accuracy.md describes the file."""

import json
import lzma
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.accuracy.cases import Case, Json, Score, plain

_EXAMPLES = 3
_INSTRUCTION = (
    "Extract the slots of the user's sentence as one JSON object. The possible keys are: {}. "
    "Copy each value from the sentence, and leave out a key that the sentence does not fill."
)


def cases(path: Path) -> Iterator[Case]:
    """Read the labelled file. The first sentences of each intent are its examples, and are never scored."""
    examples: dict[str, list[Json]] = defaultdict(list)
    with lzma.open(path) as lines:
        for row in map(json.loads, lines):
            if row["task"] == "call":
                yield Case("calls", row["id"], row["messages"], partial(_score_call, row), tools=tuple(row["tools"]))
            elif row["task"] == "slots" and len(shown := examples[row["intent"]]) < _EXAMPLES:
                shown.append(row)
            elif row["task"] == "slots":
                yield from (_slots("slots", row, []), _slots("few-shot", row, shown))


def _slots(task: str, row: Json, examples: list[Json]) -> Case:
    messages = [{"role": "system", "content": _INSTRUCTION.format(", ".join(row["names"]))}]
    for example in examples:
        messages.append({"role": "user", "content": example["text"]})
        messages.append({"role": "assistant", "content": json.dumps(example["fields"], ensure_ascii=False)})
    messages.append({"role": "user", "content": row["text"]})
    properties = {name: {"type": "string"} for name in row["names"]}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return Case(task, row["id"], messages, partial(_score_slots, row), schema)


def _score_slots(row: Json, value: Any) -> Score:
    """Score a reply's slots. An empty value or an unknown key counts as left out, and a number as its text."""
    members = value.items() if isinstance(value, dict) else ()
    given = {(name, plain(str(member))) for name, member in members if member and name in row["names"]}
    return Score(len(given & plain(row["fields"]).items()), len(given), len(row["fields"]))


def is_field_right(row: Json, name: str, value: Any) -> bool:
    """Tell whether a row accepts this value for one slot, or for one argument of its call."""
    if row["task"] == "call":
        return any(_is_accepted(value, choice) for choice in _choices(row["arguments"].get(name, [])))
    return name in row["fields"] and plain(str(value)) == plain(row["fields"][name])


def _score_call(row: Json, value: Any) -> Score:
    is_named = isinstance(value, dict) and value.get("name") == row["name"]
    return Score(is_named and _is_accepted(value.get("arguments"), row["arguments"]))


def _is_accepted(value: Any, accepted: Any) -> bool:
    """Tell whether a value is accepted. An object lists each member's choices, where `""` lets it be left out."""
    if isinstance(accepted, dict):
        return isinstance(value, dict) and all(
            any(_is_accepted(value.get(name, ""), choice) for choice in _choices(accepted.get(name, [])))
            for name in accepted | value
        )
    if isinstance(accepted, list):
        return isinstance(value, list) and len(value) == len(accepted) and all(map(_is_accepted, value, accepted))
    return bool(plain(value) == plain(accepted)) and isinstance(value, bool) == isinstance(accepted, bool)


def _choices(listed: Any) -> list[Any]:
    return listed if isinstance(listed, list) else [listed]
