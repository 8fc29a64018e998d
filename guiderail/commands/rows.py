"""Reads prompts from JSON Lines, CSV or plain text, or whole requests from one of OpenAI's Batch files.

A row that cannot be used is kept, with the reason. A batch's keys stand for whole rows, reasons included, so an output
no longer resumes if one of its rows is read or refused in another way.
"""

import csv
import json
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from guiderail.commands.common import CommandError
from guiderail.commands.files import UNDECODED, read_text
from guiderail.commands.openai_batch import BatchRequest, is_request, read_request
from guiderail.http import Json

Template = Annotated[
    str | None,
    typer.Option("--prompt", help="Such as 'Extract: {text}', naming columns.", show_default="prompt, or text"),
]
Encoding = Annotated[str | None, typer.Option(help="Of the file.", show_default="UTF-8, UTF-16 or Windows-1252")]

_PLACEHOLDER = re.compile(r"{([^\W\d][^{}\"\n]*)}")  # Other braces, as in a JSON example, are text.
_JSON_ARRAY = re.compile(r'\s*\[\s*[{"]')
_DEFAULT_COLUMNS = ("prompt", "text")
_DELIMITERS = ",;\t|"
_HEADER_LINES = 50  # A title or notes may stand above the header.


class InputRow(NamedTuple):
    """One row of an input file: its line number, its columns, and its prompt or why it has none."""

    line: int
    input: Json
    prompt: str | list[Json] | BatchRequest = ""
    error: str = ""

    @property
    def custom_id(self) -> str:
        own = self.input.get("custom_id")
        return f"line-{self.line}" if own in (None, "") else str(own)


def read_rows(path: Path, template: str | None, encoding: str | None, *, nan_is_null: bool = False) -> list[InputRow]:
    """Read a file's rows, and make the prompt of each. Raises `CommandError` if the file as a whole is unusable.

    `nan_is_null` takes the `NaN` that Python writes in JSON for a missing value.
    """
    names = [*map(_key, _PLACEHOLDER.findall(template or ""))]
    if template is not None and not names:
        raise CommandError("--prompt names no column; write one in braces, as in 'Extract: {text}'")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise CommandError(f"{path} is a workbook; save it as CSV")
    text, suffix = read_text(path, encoding), path.suffix.lower()
    lines = [f"{line}\n" for line in text.split("\n")]
    if _JSON_ARRAY.match(text) and suffix != ".txt":
        raise CommandError(f"{path} is one JSON array; write each of its items on a line, as `jq -c '.[]'` does")
    if suffix == ".txt" and not names:
        rows = (InputRow(number, {"prompt": line.strip()}) for number, line in enumerate(lines, 1) if line.strip())
    elif suffix in (".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and text.lstrip().startswith("{")):
        rows = (_json_row(number, line, nan_is_null) for number, line in enumerate(lines, 1) if line.strip())
    else:
        rows = (row for row in _csv_rows(path, lines, names))
    if not (prompted := [row if row.error else _with_prompt(row, template) for row in rows]):
        raise CommandError(f"{path} has no rows")
    return list(_with_distinct_ids(prompted))


def _with_distinct_ids(rows: list[InputRow]) -> Iterator[InputRow]:
    firsts: dict[str, int] = {}
    for row in rows:
        first = firsts.setdefault(row.custom_id, row.line) if isinstance(row.prompt, BatchRequest) else row.line
        yield row if first == row.line else row._replace(error=f"line {first} has the same custom_id")


def prompt_columns(row: InputRow, template: str | None) -> list[str]:
    """Name the columns of a row that went into its prompt."""
    if isinstance(row.prompt, list):
        used = ["messages"]
    else:
        used = [*map(_key, _PLACEHOLDER.findall(template or _usual_template([*map(_key, row.input)])))]
    return [name for name in row.input if _key(name) in used]


def _usual_template(keys: Container[str]) -> str:
    return "{" + next((name for name in _DEFAULT_COLUMNS if name in keys), "prompt") + "}"


def _key(name: str) -> str:
    return " ".join(name.casefold().split())


def _with_prompt(row: InputRow, template: str | None) -> InputRow:
    """Give a row its prompt, or an error if it cannot have one."""
    values = {_key(name): value for name, value in row.input.items()}
    if UNDECODED.search(shown := json.dumps(row.input, ensure_ascii=False)):
        return row._replace(error="it has bytes that are not text; --encoding names the file's encoding")
    if re.search("[\ud800-\udfff]", shown):
        return row._replace(error="it has a lone surrogate, which is not text")
    if template is None and isinstance(values.get("messages"), list):
        return row._replace(prompt=values["messages"])
    if template is None and is_request(row.input) and not values.keys() & _DEFAULT_COLUMNS:
        try:
            return row._replace(prompt=read_request(row.input))
        except ValueError as error:
            return row._replace(error=str(error))
    template = template or _usual_template(values)
    names = [*map(_key, _PLACEHOLDER.findall(template))]
    if missing := [name for name in names if name not in values]:
        return row._replace(error=f"it has no '{missing[0]}'")
    if not any(_text(values[name]) for name in names):
        return row._replace(error=f"its '{names[0]}' is empty")
    return row._replace(prompt=_PLACEHOLDER.sub(lambda found: _text(values[_key(found[1])]), template))


def _text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _json_row(number: int, line: str, nan_is_null: bool) -> InputRow:
    def constant(name: str) -> float | None:
        return None if nan_is_null and name == "NaN" else float(name)

    try:
        value = json.loads(line.lstrip("\ufeff"), parse_constant=constant)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        return InputRow(number, {}, error=f"it is not JSON: {getattr(error, 'msg', error)}")
    if not isinstance(value, dict | str):
        return InputRow(number, {}, error="it is neither an object nor a string")
    return InputRow(number, value if isinstance(value, dict) else {"prompt": value})


def _csv_rows(path: Path, lines: list[str], names: list[str]) -> Iterator[InputRow]:
    csv.field_size_limit(1 << 30)
    start, delimiter, header = _header(path, lines, names)
    for number, cells in _records(lines, start, delimiter):
        if isinstance(cells, str):
            yield InputRow(number, {}, error=cells)
        elif any(map(str.strip, cells)) and (len(header) == 1 or [cell.strip() for cell in cells] != header):
            is_long = any(map(str.strip, cells[len(header) :]))
            error = f"it has {len(cells)} cells, but the header has {len(header)}" if is_long else ""
            yield InputRow(number, {name: cell for name, cell in zip(header, cells, strict=False) if name}, error=error)


def _header(path: Path, lines: list[str], names: list[str]) -> tuple[int, str, list[str]]:
    """Find the first line that has the columns which the prompt needs. Return its number, delimiter and cells."""
    for number, line in enumerate(lines[:_HEADER_LINES], 1):
        splits = ((one, [cell.strip() for cell in next(csv.reader([line], delimiter=one), [])]) for one in _DELIMITERS)
        for delimiter, header in sorted(splits, key=lambda split: -len(split[1])):
            keys = [_key(name) for name in header if name]
            if set(names) <= set(keys) if names else set(_DEFAULT_COLUMNS) & set(keys):
                if len(set(keys)) < len(keys):
                    raise CommandError(f"{path}, line {number}: two columns are named '{max(keys, key=keys.count)}'")
                # With one column, no delimiter shows. Commas in it may then be unquoted.
                return number, delimiter if len(header) > 1 else "\x1f", header
    wanted = " and ".join(map(repr, names)) or "'prompt' or 'text'; name others with --prompt 'Extract: {column}'"
    raise CommandError(f"{path} has no header with {wanted}")


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each record's first line number, with its cells or an error. A stray quote spoils that line alone."""
    while start < len(lines):
        reader = csv.reader(map(lines.__getitem__, range(start, len(lines))), delimiter=delimiter, strict=True)
        try:
            yield start + 1, next(reader)
            start += reader.line_num
        except csv.Error as error:
            start += 1
            yield start, f"its quotes do not match: {error}"
