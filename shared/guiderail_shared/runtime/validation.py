"""Reads JSON that came from outside, and says in one line what is wrong with it."""

import json
import math
from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Any

from pydantic import ValidationError


def parse_json(text: str | bytes | bytearray) -> Any:
    """Parse strict JSON: no NaN, no infinity, no digits lost. Every failure is a `ValueError` that names its cause."""
    try:
        return json.loads(text, parse_float=_number, parse_constant=_number)
    except RecursionError:
        raise ValueError("it is past the limit on nesting") from None


def describe(error: ValidationError) -> tuple[str | None, str]:
    """Return the field that pydantic rejected, and a message about it."""
    # Of a union's failures, the closest is the deepest, and then one whose member was of the right type.
    problem = max(error.errors(), key=lambda problem: (len(problem["loc"]), not _is_mistyped(problem)))
    if problem["type"].startswith("recursion_"):
        return str(problem["loc"][0]), f"{problem['loc'][0]} is past the limit on nesting"
    members = {"str", "int", "bool", "constrained-str", "constrained-int"}
    field = ".".join(str(part) for part in problem["loc"] if "[" not in str(part) and part not in members)
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "literal_error" and isinstance(problem["input"], str):
        message += f", not {problem['input'][:40]!r}"
    elif problem["type"] == "string_unicode":
        message = "a string holds a lone surrogate, which is not text"
    return field or None, f"{field}: {message}" if field else message


def _is_mistyped(problem: Mapping[str, Any]) -> bool:
    is_literal = problem["type"] == "literal_error"
    return problem["type"].endswith("_type") or (is_literal and isinstance(problem["input"], (dict, list)))


def _number(text: str) -> float:
    """Parse a float, and refuse one that would lose digits: a rounded bound would be enforced as another number."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    if repr(number) == text or not text.lower().partition("e")[0].strip("-0."):
        return number
    if number:
        exact = Decimal(text)
        digits = len(bytes(exact.as_tuple().digits).rstrip(b"\0"))
        if exact in (Decimal(repr(number)), Context(digits).create_decimal(number)):
            return number
        if exact == int(exact):
            return int(exact)
    raise ValueError(f"{text[:40]} is more precise than a 64-bit float")
