"""Reading JSON that came from outside, and saying in one line what is wrong with it."""

import json
import math
from typing import Any

from pydantic import ValidationError


def parse_json(text: str | bytes) -> Any:
    """Strict JSON: no NaN, no infinite numbers. Every failure is a `ValueError` that names its cause."""
    try:
        return json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is past the limit on nesting") from None


def describe(error: ValidationError) -> tuple[str | None, str]:
    """The field that pydantic rejected, and a message about it."""
    # Of a union's failures, the deepest is that of the member which came closest.
    problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
    members = {"str", "int", "bool"}
    field = ".".join(str(part) for part in problem["loc"] if "[" not in str(part) and part not in members)
    message = problem["msg"].removeprefix("Value error, ")
    return field or None, f"{field}: {message}" if field else message


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
