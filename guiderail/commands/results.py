"""Writes a batch's results in order, and finds how far an earlier run got.

Each record ends with a key that stands for its row and request. The output is thus its own record of progress, and one
that another job wrote is never taken for this one's.
"""

import csv
import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol, get_args

from guiderail.commands.common import CommandError
from guiderail.commands.fields import least_confidence, overruled_text, pointer_of
from guiderail.commands.rows import InputRow
from guiderail.http import ApiError, Json

Status = Literal["ok", "doubtful", "overruled", "closed", "error"]

_NOTES = ("closed_fields", "overruled_fields", "relaxed_violations", "confidence", "doubtful_fields")
_KEY_DIGITS = 16
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


class Result(NamedTuple):
    """The outcome of one row."""

    status: Status
    output: Any = None
    closed_fields: Sequence[str] = ()
    overruled_fields: Sequence[Json] = ()
    relaxed_violations: Sequence[Json] = ()
    error: str = ""
    reply: Json | ApiError | None = None  # The server's, if it was asked.
    confidence: Mapping[str, float] | None = None  # By pointer, if the server gave it.
    doubtful_fields: Sequence[str] = ()

    def with_doubts(self, min_confidence: float) -> "Result":
        """Name the values whose confidence is too low. A row that has any is no longer `ok`."""
        doubtful = [pointer for pointer, one in (self.confidence or {}).items() if one < min_confidence]
        status = "doubtful" if doubtful and self.status == "ok" else self.status
        return self._replace(status=status, doubtful_fields=doubtful)


class OutputFormat(Protocol):
    """How results are written to a file, and recognized there when a run resumes."""

    header: bytes
    opening: bytes  # How an output begins.

    def record(self, row: InputRow, result: Result, key: str) -> bytes: ...

    def ending(self, status: str, key: str) -> bytes:
        """Return the bytes with which a record ends. No text inside one can look like them."""


class JsonLines:
    """Writes a JSON object for each row, with its input and its output."""

    header, opening = b"", b'{"line": '

    def record(self, row: InputRow, result: Result, key: str) -> bytes:
        outcome = {"error": result.error} if result.error else {"output": result.output}
        notes = {name: found for name in _NOTES if (found := getattr(result, name))}
        fields = {"line": row.line, "input": row.input, **outcome, **notes, "status": result.status, "key": key}
        return _json_line(fields)

    def ending(self, status: str, key: str) -> bytes:
        return f'"status": "{status}", "key": "{key}"}}\n'.encode()


class OpenAiLines:
    """Writes the output of OpenAI's Batch API.

    That has no field for a status or a key, so a record's `id` holds them.
    """

    header, opening = b"", b'{"custom_id": '

    def record(self, row: InputRow, result: Result, key: str) -> bytes:
        body, status, code = result.reply, 200, "invalid_reply" if result.reply else "invalid_request"
        if isinstance(error := body, ApiError):
            status = error.status or 500
            kind = "invalid_request_error" if status < 500 else "server_error"
            body = {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
            code = str(error.code or kind)
        return _json_line(
            {
                "custom_id": row.custom_id,
                "response": body and {"status_code": status, "request_id": key, "body": body},
                "error": {"code": code, "message": result.error} if result.error else None,
                "id": f"batch_req_{result.status}_{key}",
            }
        )

    def ending(self, status: str, key: str) -> bytes:
        return f'"id": "batch_req_{status}_{key}"}}\n'.encode()


class Csv:
    """Writes CSV, with the byte order mark that Excel needs to read UTF-8.

    Each of `properties` gets a column, beside the whole output. If what has been `written` has no column for overruled
    fields, the rest has none either. Their status still shows. With `has_confidence`, each property gets a second
    column, for the least confidence of the values in it.
    """

    def __init__(
        self, rows: Sequence[InputRow], properties: Sequence[str], written: bytes = b"", has_confidence: bool = False
    ) -> None:
        self._inputs, self._properties = list(dict.fromkeys(name for row in rows for name in row.input)), properties
        names = "line", *self._inputs, *(f"output.{name}" for name in properties)
        self._has_confidence = has_confidence
        doubts = [*(f"confidence.{name}" for name in properties), "confidence", "doubtful_fields"] * has_confidence
        short, full = (
            "\ufeff".encode() + _csv_line([*names, "output", "closed_fields", "error", *more, "status", "key"])
            for more in ([], ["overruled_fields", *doubts])
        )
        self._lists_overruled = not written.startswith(short)
        self.header = self.opening = full if self._lists_overruled else short

    def record(self, row: InputRow, result: Result, key: str) -> bytes:
        values = result.output if isinstance(result.output, dict) else {}
        own = *map(row.input.get, self._inputs), *map(values.get, self._properties), result.output
        overruled = [overruled_text(result.overruled_fields)] * self._lists_overruled
        notes = " ".join(result.closed_fields), result.error, *overruled, *self._doubts(result)
        return _csv_line([row.line, *own, *notes, result.status, key])

    def _doubts(self, result: Result) -> list[Any]:
        if not self._has_confidence:
            return []
        paths = *([name] for name in self._properties), []
        least = (least_confidence(result.confidence, pointer_of(path)) for path in paths)
        return [*least, " ".join(pointer or "the whole value" for pointer in result.doubtful_fields)]

    def ending(self, status: str, key: str) -> bytes:
        return f',"{status}","{key}"\r\n'.encode()


def key_of(row: InputRow, settings: Json) -> str:
    """Hash a row and the settings of its request into the key that ends its record."""
    return hashlib.sha256(json.dumps([row, settings]).encode()).hexdigest()[:_KEY_DIGITS]


@contextmanager
def open_locked(path: Path) -> Iterator[BinaryIO]:
    """Open an output for this run alone. The lock is on the file, whatever its name, and ends with the process."""
    from filelock import lock_descriptor  # It takes long to import.

    with path.open("a+b") as stream:
        if not lock_descriptor(stream.fileno(), blocking=False):
            raise CommandError(f"another run is writing {path}; wait for it to end, or stop it and then resume")
        stream.seek(0)
        yield stream


def progress_in(data: bytes, formatter: OutputFormat, keys: Sequence[str]) -> tuple[int, Counter[str]]:
    """Find how many bytes of an output are whole records, and count those records' statuses.

    What follows them was torn by an interruption. Raises `CommandError` if another job wrote the output.
    """
    pattern = re.escape(formatter.ending("STATUS", "KEY")).replace(
        b"STATUS", f"({'|'.join(get_args(Status))})".encode()
    )
    endings = list(re.finditer(pattern.replace(b"KEY", b"([0-9a-f]{%d})" % _KEY_DIGITS), data))
    lead, end = formatter.opening, endings[-1].end() if endings else 0
    is_ours = lead.startswith(data[: len(lead)]) and (formatter.header or b"\n" not in data[end:])
    if not is_ours or [ending[2].decode() for ending in endings] != keys[: len(endings)]:
        raise CommandError("the output file is not from this input, schema and settings; --overwrite replaces it")
    return end, Counter(ending[1].decode() for ending in endings)


def unshielded(cell: str) -> str:
    """Take off the apostrophe that a CSV has before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def _json_line(fields: Json) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _csv_line(values: Sequence[Any]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, values))
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str | float:
    """Make a CSV cell of a value. Text that looks like a formula gets an apostrophe, so no spreadsheet runs it."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    return value if type(value) in (int, float) else "" if value is None else json.dumps(value, ensure_ascii=False)
