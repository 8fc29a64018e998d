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

T = TypeVar("T")

TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
_NOTHING = ("null", "none", "nan", "n/a", "na", "#n/a", "-", "\u2013", "\u2014")
_SHIELD = re.compile(r"\A'(?=[=+\-@])")  # What `batch` and spreadsheets put before text that looks like a formula.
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
        if isinstance(value, str):
            try:
                value = self._parsed(_SHIELD.sub("", value.strip()), shape)
            except CellError as error:
                raise CellError(f"{value.strip()[:60]!r} {error}") from None
        if isinstance(value, dict):
            named = {shape.name_like(str(key)) or str(key): member for key, member in value.items()}
            return {name: self.read(member, shape.at(name)) for name, member in named.items()}
        if isinstance(value, list | tuple):
            return [self.read(item, shape.at(EACH)) for item in value]
        if value is not None and shape.types - {"null"} == {"array"}:
            return [self.read(value, shape.at(EACH))]
        return bool(value) if value in (0, 1) and shape.types - {"null"} == {"boolean"} else value

    def _parsed(self, text: str, shape: Shape) -> Any:
        types, word = shape.types, text.casefold()
        if text in shape.options:
            return text
        alike = {one for one in shape.options if isinstance(one, str) and _words(one) == _words(text)}
        if text and len(alike) == 1:
            return alike.pop()
        if not text or word == "null" or (word in _NOTHING and not shape.is_free_text):
            return None
        if text[0] in "[{" and (not types or types & {"array", "object"}):
            return _literal(text)
        if shape.formats == {"date"}:
            return self._date(text)
        if not types or "string" in types:
            return text
        if "boolean" in types and word in TRUTHS:
            return TRUTHS[word]
        if types & {"integer", "number"}:
            return self._number(text, "number" not in types)
        if "array" in types and not shape.at(EACH).names:
            return self._items(text, shape.at(EACH))
        if len(shape.names) == 1:
            return {shape.names[0]: text}
        raise CellError("is neither true nor false" if "boolean" in types else "is not JSON, as its field needs")

    def _items(self, text: str, item: Shape) -> list[str]:
        separator = next((one for one in _SEPARATORS if one in text), None)
        if separator is None or text in item.options:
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
        words, readings = " ".join(re.split(r"[\s,./-]+", re.sub(r"[T ]0?0:00(:00)?Z?\Z", "", text))), {}
        for order, forms in _DATES.items():
            for form in forms:
                with suppress(ValueError):
                    readings[order] = datetime.strptime(words, form).date().isoformat()
        if (
            re.fullmatch(r"\d+\.\d+\.\d+", text) and "day first" in readings
        ):  # Nobody who writes dots puts the month first.
            return readings["day first"]
        return self._chosen(readings, "a date", "2024-01-31")

    def _chosen(self, readings: dict[str, T], kind: str, example: str) -> T:
        """Pick among a text's readings, each under the habit that gives it. One with a single reading shows a habit."""
        if len(readings) == 1:
            self._habits.update(readings)
        values = {value for habit, value in readings.items() if habit in self._habits} or set(readings.values())
        if len(values) == 1:
            return values.pop()
        problem = f"may be {' or '.join(sorted(map(str, values)))}" if values else f"is not {kind}"
        raise CellError(f"{problem}; write {kind} as {example}")


def _words(text: str) -> list[str]:
    return re.split(r"[\s_]+|(?<=\w)-(?=\w)", text.casefold().rstrip("."))


def _literal(text: str) -> Any:
    """Parse JSON, or the Python that pandas writes for a list or a dict."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=lambda _: None)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    raise CellError("is not valid JSON")
