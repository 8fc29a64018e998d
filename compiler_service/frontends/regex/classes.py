"""Computes the set of characters that one position of a regex matches."""

import re
import sys
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
import regex

from compiler_service import limits
from compiler_service.automata import charset
from compiler_service.automata.charset import CharSet
from compiler_service.errors import GrammarError

_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_ECMA_SPACE = r"[\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]"


class Flavor(Enum):
    """Whose meaning a regex's classes and anchors take: Python's, or a combination of that and ECMA-262's.

    JSON Schema's flavor is ECMA-262, but validators written in Python use their own, with Unicode classes. A pattern is
    therefore read in two ways: for the texts that both match, and for those that either does. A negation swaps the two,
    so that whatever is generated is valid under both.
    """

    PYTHON = auto()
    BOTH = auto()
    EITHER = auto()

    def negated(self) -> "Flavor":
        return {Flavor.BOTH: Flavor.EITHER, Flavor.EITHER: Flavor.BOTH}.get(self, self)


def dot(flags: int, flavor: Flavor) -> CharSet:
    """Return the characters that `.` matches."""
    breaks = "\n\r\u2028\u2029" if flavor is Flavor.BOTH else "\n"
    return charset.complement(charset.of("" if flags & re.DOTALL else breaks))


def members(parts: Iterable[tuple[Any, Any]], flags: int, flavor: Flavor, *, negated: bool = False) -> CharSet:
    """Return the characters of a bracketed class, given as the parser's literals, ranges and categories."""
    listed: list[tuple[int, int]] = []
    named: list[tuple[int, int]] = []
    for op, value in parts:
        match str(op):
            case "NEGATE":
                negated = True
            case "LITERAL":
                listed.append((value, value))
            case "RANGE":
                listed.append(value)
            case _:
                named += _category(str(value), flags & re.ASCII, flavor.negated() if negated else flavor)
    if flags & re.IGNORECASE and listed:
        same = re.findall(f"[{as_class_text(listed)}]", _cased_characters(), flags & (re.IGNORECASE | re.ASCII))
        listed += charset.of("".join(same))
        limits.spend(100)
    limits.spend(len(named))
    chars = charset.union(listed + named)
    return charset.complement(chars) if negated else chars


def as_class_text(ranges: Iterable[tuple[int, int]]) -> str:
    """Write ranges as the inside of a bracketed class. A class cannot be empty, so no ranges give a surrogate."""
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges) or r"\ud800"


def unicode_property(name: str) -> CharSet:
    try:
        return _matches(regex.compile(rf"\p{{{name}}}+"))
    except regex.error:
        raise GrammarError(f"the regex names an unknown Unicode property, {name}") from None


@cache
def _category(name: str, ascii_only: int, flavor: Flavor) -> CharSet:
    escape, inverse = _CATEGORIES[name.rpartition("_")[2]], "_NOT_" in name
    chars = _matches(re.compile(f"{escape}+", ascii_only))
    if flavor is not Flavor.PYTHON:
        ecma = _matches(re.compile(f"{_ECMA_SPACE if escape == _CATEGORIES['SPACE'] else escape}+", re.ASCII))
        either = (flavor is Flavor.EITHER) != inverse
        chars = charset.union(chars + ecma) if either else charset.intersection(chars, ecma)
    return charset.complement(chars) if inverse else chars


@cache
def _matches(runs: re.Pattern[str] | regex.Pattern[str]) -> CharSet:
    return charset.union((run.start(), run.end() - 1) for run in runs.finditer(_all_characters()))


@cache
def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _cased_characters() -> str:
    return "".join(char for char in _all_characters() if char.lower() != char or char.upper() != char)
