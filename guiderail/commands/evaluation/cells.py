"""Reads what a person or a spreadsheet wrote in a cell as the value that a schema has there.

A text with two readings, such as `1,250` or `01/02/2024`, is read as the file's other values show, or else refused.
"""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from guiderail.commands.evaluation.shapes import EACH, Shape
from guiderail.commands.results import unshielded

T = TypeVar("T")

TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
_NOTHING = ("null", "none", "nan", "n/a", "na", "#n/a", "-", "\u2013", "\u2014")
_PYTHON_STRING = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")(\s+(?=['"]))?""")  # And a gap before another.
_TIME = re.compile(r"[T ,]+(\d\d?:\d\d.*)")
_CLOCKS = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p")
_SEPARATORS = "\n;|,"
_NUMBERS = {  # By the decimal mark. Digits may be grouped in threes or, as in India, in twos.
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}({gap}\d{{2,3}})*{gap}\d{{3}})([{mark}]\d+)?(e[+-]?\d\d?)?")
    for mark, gap in ((".", "[, '\u2019]"), (",", "[. '\u2019]"))
}
_DATES = {
    "year first": ("%Y %m %d", "%Y%m%d"),
    "named month": ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"),
    "day first": ("%d %m %Y", "%d %m %y"),
    "month first": ("%m %d %Y", "%m %d %y"),
}


class CellError(ValueError):
    """A cell cannot be read. The message follows the cell's text."""


class CellReader:
    """Reads the cells of one file, and learns from them how it writes numbers and dates."""

    def __init__(self) -> None:
        self._habits = set[str]()
        self.has_split_text = False  # Whether commas were taken to part a list of free texts.

    def read(self, value: Any, shape: Shape) -> Any:
        """Return a label as a reply would hold it, with `None` for nothing. Raises `CellError`."""
        try:
            value = _fitted(self._parsed(unshielded(value).strip(), shape) if isinstance(value, str) else value, shape)
        except CellError as error:
            raise CellError(f"{str(value).strip()[:60]!r} {error}") from None
        if isinstance(value, dict):
            named = {shape.name_like(str(key)) or str(key): member for key, member in value.items()}
            return {name: self.read(member, shape.at(name)) for name, member in named.items()}
        return [self.read(item, shape.at(EACH)) for item in value] if isinstance(value, list) else value

    def _parsed(self, text: str, shape: Shape) -> Any:
        types, word = shape.types, text.casefold()
        if option := _option(text, shape):  # It comes first, since an option may be `none` or `[other]`.
            return option
        if not text or word == "null" or (word in _NOTHING and not shape.is_free_text):
            return None
        if text[0] in "[{" and (not types or types & {"array", "object"}):
            return _literal(text)
        if shape.formats == {"date"}:
            return self._date(re.sub(r"[T ]0?0:00(:00)?Z?\Z", "", text))
        if shape.formats == {"date-time"}:
            return self._date_time(text)
        if not types or "string" in types:
            return text
        if "boolean" in types and word in TRUTHS:
            return TRUTHS[word]
        if types & {"integer", "number"}:
            return self._number(text, "number" not in types)
        if "array" in types and not shape.at(EACH).names:
            return self._items(text, shape.at(EACH))
        if "object" in types:
            return text
        raise CellError("is neither true nor false" if "boolean" in types else "is not JSON, as its field needs")

    def _items(self, text: str, item: Shape) -> list[str]:
        separator = next((one for one in _SEPARATORS if one in text), None)
        if separator is None:
            return [text]
        self.has_split_text |= separator == "," and item.is_free_text
        return [part for part in text.split(separator) if part.strip()]

    def _number(self, text: str, is_whole: bool) -> float:
        bare = "".join(one for one in unicodedata.normalize("NFKC", text) if unicodedata.category(one) != "Sc")
        bare = re.sub(r"\A\((.*)\)\Z|\A([^-]*)-\Z", r"-\1\2", bare.replace("\u2212", "-").strip().lower())
        bare, readings = re.sub(r"\A-\s+", "-", bare), dict[str, float]()
        for mark, pattern in _NUMBERS.items():
            if pattern.fullmatch(bare):
                digits = re.sub(rf"[^\de+{mark}-]", "", bare).replace(mark, ".")
                with suppress(ValueError):
                    readings[mark] = int(digits) if digits.lstrip("+-").isdigit() else float(digits)
        if is_whole and len(readings) > 1:
            readings = {mark: number for mark, number in readings.items() if number % 1 == 0} or readings
        elif "." in readings and "," not in bare and "," not in self._habits and len(set(readings.values())) > 1:
            return readings["."]  # It is JSON's own spelling, and nothing in the file speaks against that.
        return self._chosen(readings, "a number", "1250.5")

    def _date(self, text: str) -> str:
        words, readings = " ".join(re.split(r"[\s,./-]+", text)), {}
        for order, forms in _DATES.items():
            for form in forms:
                with suppress(ValueError):
                    readings[order] = datetime.strptime(words, form).date().isoformat()
        if re.fullmatch(r"\d+\.\d+\.\d+", text) and "day first" in readings:
            return readings["day first"]  # Nobody who writes dots puts the month first.
        return self._chosen(readings, "a date", "2024-01-31")

    def _date_time(self, text: str) -> str:
        with suppress(ValueError):
            datetime.fromisoformat(text.upper())
            return text
        day, clock, *_ = *_TIME.split(text), "0:00"
        for form in _CLOCKS:
            with suppress(ValueError):
                time = datetime.strptime("".join(clock.split()), form).time()
                break
        else:
            raise CellError("is not a time; write a time as 2024-01-31T14:30:00Z")
        return f"{self._date(day)}T{time}"

    def _chosen(self, readings: dict[str, T], kind: str, example: str) -> T:
        """Pick among a text's readings, each under the habit that gives it. One with a single reading shows a habit."""
        if len(readings) == 1:
            self._habits.update(readings)
        values = {value for habit, value in readings.items() if habit in self._habits} or set(readings.values())
        if len(values) == 1:
            return values.pop()
        problem = f"may be {' or '.join(sorted(map(str, values)))}" if values else f"is not {kind}"
        raise CellError(f"{problem}; write {kind} as {example}")


def _fitted(value: Any, shape: Shape) -> Any:
    """Give a value the outer form of its field. A list's only item, or an object's only member, may stand for it."""
    types = shape.types - {"null"}
    kind = "object" if isinstance(value, dict) else "array" if isinstance(value, list) else None
    if value is None or not types or kind in types:
        return value
    if value in ([], {}):
        return None
    if types == {"array"}:
        return [value]
    if types == {"object"} and len(shape.names) == 1:
        return {shape.names[0]: value}
    if kind == "array" and len(value) == 1:
        return _fitted(value[0], shape)
    if kind or types == {"object"}:
        raise CellError(f"is not of its field's type, which is {' or '.join(sorted(types))}")
    return bool(value) if value in (0, 1) and types == {"boolean"} else value


def _option(text: str, shape: Shape) -> str | None:
    """Find the option that a text spells. It may be one of a list's items, or of an object's only property."""
    for _ in range(3):  # As far as an item of the only property. A schema may refer to itself.
        if text in shape.options:
            return text
        if alike := {one for one in shape.options if isinstance(one, str) and _words(one) == _words(text)}:
            return alike.pop() if text and len(alike) == 1 else None
        if shape.types - {"null"} not in ({"array"}, {"object"}) or len(shape.names) > 1:
            break
        shape = shape.at(shape.names[0] if shape.names else EACH)
    return None


def _words(text: str) -> list[str]:
    return re.split(r"[\s_]+|(?<=\w)-(?=\w)", text.casefold().rstrip("."))


def _literal(text: str) -> Any:
    """Parse JSON, or the Python that pandas writes for a list, a dict or an array. That last has no commas."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=lambda _: None)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        parted = _PYTHON_STRING.sub(lambda found: found[1] + "," * bool(found[2]), text)
        return json.loads(json.dumps(ast.literal_eval(parted), allow_nan=False))
    raise CellError("is not valid JSON")
