"""Judges a JSON text by `jsonschema`, with exact numbers and asserted formats. It shares no code with the compiler."""

import json
import re
from collections.abc import Callable
from datetime import date, time
from decimal import Decimal, localcontext
from typing import Any

from jsonschema import Draft4Validator, Draft202012Validator, FormatChecker, validators
from referencing import Registry

_PRECISION = 2_000  # A remainder fails unless the whole quotient fits.
_TIME = re.compile(r"(\d\d:\d\d):(?:[0-5]\d|60)(?:\.\d+)?(?:[Zz]|[+-](\d\d:\d\d))", re.ASCII)
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:(?:[\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*", re.ASCII)
_LABEL = re.compile(r"(?!-)[A-Za-z0-9-]{1,63}(?<!-)")


class _RepeatedKeyError(ValueError):
    pass


class Judge:
    def __init__(self, schema: Any) -> None:
        validator = validators.validator_for(schema, default=Draft202012Validator)
        self._has_whole_floats = validator is not Draft4Validator  # There 1.0 is no integer.
        exact = json.loads(json.dumps(schema), parse_float=self._number)
        # The empty registry keeps `jsonschema` from fetching a reference.
        self._validator = validator(exact, format_checker=_FORMATS, registry=Registry())

    def fault(self, text: str) -> str | None:
        """What is wrong with the text, if anything is."""
        with localcontext(prec=_PRECISION):
            try:
                value = json.loads(text, parse_float=self._number, object_pairs_hook=_without_repeats)
            except (json.JSONDecodeError, _RepeatedKeyError) as error:
                return str(error)
            return next((f"{error.json_path}: {error.message}" for error in self._validator.iter_errors(value)), None)

    def _number(self, text: str) -> Decimal | int:
        number = Decimal(text)
        return int(number) if self._has_whole_floats and number == int(number) else number


def verdict(schema: Any, text: str) -> tuple[str, str]:
    try:
        fault = Judge(schema).fault(text)
    except (re.error, AttributeError, TypeError) as error:  # ECMA's own syntax, or keywords in an older draft's form.
        return "beyond the judge", repr(error)
    return ("valid", "") if fault is None else ("invalid", f"{fault} in {text}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise _RepeatedKeyError("a key is repeated")
    return dict(pairs)


def _is_time(text: str) -> bool:
    found = _TIME.fullmatch(text)
    return found is not None and all(time.fromisoformat(clock) for clock in found.groups("00:00"))


def _is_date_time(text: str) -> bool:
    return text[10:11] in ("T", "t") and date.fromisoformat(text[:10]).isoformat() == text[:10] and _is_time(text[11:])


def _format_checker() -> FormatChecker:
    """Make `jsonschema`'s format checker, with common formats for which it would need further packages."""
    checker = FormatChecker(())
    checker.checkers.update(Draft202012Validator.FORMAT_CHECKER.checkers)

    def add(name: str, test: Callable[[str], object]) -> None:
        checker.checks(name, ValueError)(lambda value: not isinstance(value, str) or bool(test(value)))

    add("time", _is_time)
    add("date-time", _is_date_time)
    add("uri", _URI.fullmatch)
    add("hostname", lambda text: len(text) <= 253 and all(map(_LABEL.fullmatch, text.split("."))))
    return checker


_FORMATS = _format_checker()
