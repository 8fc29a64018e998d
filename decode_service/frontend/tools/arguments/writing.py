"""Writes a call's arguments as a model usually does."""

import json
from typing import Any

from guiderail_shared.grammar.syntax import ArgumentSyntax


def write_arguments(arguments: Any, syntax: ArgumentSyntax | None) -> str:
    """Write arguments in a syntax. Those that are no object, as a client may send them, stay JSON."""
    if not syntax or not isinstance(arguments, dict):
        return _json(arguments)
    if syntax.style == "gemma":
        return _gemma(arguments, syntax.after_value)
    if syntax.style == "python":
        return f"({', '.join(f'{key}={_python(value)}' for key, value in arguments.items())})"
    return syntax.line_break + "".join(_element(key, value, syntax) for key, value in arguments.items())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else _json(value)


def _gemma(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_gemma(member, quote)}' for key, member in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(_gemma(item, quote) for item in value)}]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _element(key: str, value: Any, syntax: ArgumentSyntax) -> str:
    before, text = (syntax.before_string, value) if isinstance(value, str) else (syntax.before_other, _json(value))
    head = syntax.before_key + key + syntax.after_key + syntax.line_break * syntax.has_value_tag + before
    return head + syntax.padding + text + syntax.padding + syntax.after_value + syntax.line_break
