"""Finds what each row of a file expects, and which fields can be scored.

An expected value never reaches the model: a prompt that names its column is refused.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from guiderail.commands.common import CommandError
from guiderail.commands.evaluation.cells import CellError, CellReader
from guiderail.commands.evaluation.columns import USUAL_COLUMN, document_of, label_columns, listed, path_of
from guiderail.commands.evaluation.runs import Version
from guiderail.commands.evaluation.scoring import is_empty, value_at
from guiderail.commands.evaluation.shapes import EACH, FieldPath, Shape
from guiderail.commands.fields import pointer_of
from guiderail.commands.rows import InputRow, prompt_columns
from guiderail.http import Json


class Case(NamedTuple):
    """A labelled row: its prompt under each version, the reply that it expects, and the fields that it labels."""

    line: int
    rows: list[InputRow]
    expected: Any
    fields: Sequence[FieldPath] = ()


class Labels(NamedTuple):
    cases: list[Case]
    fields: list[FieldPath]
    left_out: dict[int, str]  # Why, by line.
    notes: list[str]


def read_labels(versions: Sequence[Version], column: str | None, ignored: Sequence[str], skip_empty: bool) -> Labels:
    """Read the expected values of the versions' rows. Raises `CommandError` if there is nothing to score."""
    shape, notes = Shape.either(version.shape for version in versions), list[str]()
    if len({tuple(row.line for row in version.rows) for version in versions}) > 1:
        raise CommandError("the two prompts name the columns of different header lines")
    table = list(zip(*(version.rows for version in versions), strict=True))
    left_out = {row.line: row.error for rows in table for row in rows if row.error}
    table = [rows for rows in table if rows[0].line not in left_out]
    prompted = {name for rows in table for name in prompted_columns(rows, versions)}
    names = list(dict.fromkeys(name for rows in table for name in rows[0].input))
    skipped = [_ignored_path(name, shape) for name in ignored]
    columns = {name: path for name, path in label_columns(names, column, shape).items() if not _is_in(path, skipped)}
    if leaked := [name for name in columns if name in prompted]:
        raise CommandError(
            f"'{leaked[0]}' holds expected values, but it is in the prompt, so the model would be shown its answer; "
            "take it out of the prompt, or leave its field out with --ignore"
        )
    if table and not columns and not any(_last_answer(rows[0]) for rows in table):
        fields = f", or one for each field, such as '{shape.names[0]}'" if shape.names else ""
        raise CommandError(f"no column holds expected values: name one '{USUAL_COLUMN}' or with --expected{fields}")
    if unread := [name for name in names if name not in {*columns, *prompted, *ignored}]:
        notes.append(f"Columns that are neither in the prompt nor scored: {listed(unread)}.")
    cases = _read_cases(table, columns, shape, versions[-1].is_json, left_out, notes)
    if not cases:
        raise CommandError("no row can be used; line {}: {}".format(*min(left_out.items())))
    scored = _scored_fields(cases, shape, skipped, notes)
    cases = _with_fields(cases, scored, versions, skip_empty, notes)
    if not (scored := [path for path in scored if any(path in case.fields for case in cases)]):
        raise CommandError("no row has an expected value for a field of the schema. " + " ".join(notes))
    return Labels(cases, scored, dict(sorted(left_out.items())), notes)


def prompted_columns(rows: Sequence[InputRow], versions: Sequence[Version]) -> Iterator[str]:
    """Name the columns of a row that some version shows to the model."""
    for row, version in zip(rows, versions, strict=True):
        yield from prompt_columns(row, version.settings.template)


def _ignored_path(name: str, shape: Shape) -> FieldPath:
    if not (path := path_of(name, shape, is_known=True)):
        raise CommandError(f"--ignore {name}: the schema has no such field")
    if not shape.has(path):
        raise CommandError(f"--ignore {name}: a list's items are scored together, so write {EACH} for the number")
    return path


def _is_in(path: FieldPath, outer: Iterable[FieldPath]) -> bool:
    """Tell whether a path is, or leads into, one of some others. In those, `EACH` stands for any item."""
    return any(
        len(one) <= len(path) and all(own in (step, EACH) for own, step in zip(one, path, strict=False))
        for one in outer
    )


def _last_answer(row: InputRow) -> Json | None:
    """Return the assistant's message that ends a conversation, as in a file for fine-tuning."""
    match row.prompt:
        case [_, *_, {"role": "assistant"} as answer] if isinstance(row.prompt, list):
            return dict(answer)
    return None


def _label_in(answer: Json, is_json: bool) -> Any:
    """Read an assistant's message as a reply is read: its parts are joined, and JSON is parsed."""
    match content := answer.get("content"):
        case [{"text": str()}, *_]:
            content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    if is_json and isinstance(content, str):
        with suppress(ValueError, RecursionError):
            return json.loads(content, parse_constant=lambda _: None)
    return content


def _without_answer(row: InputRow) -> InputRow:
    return row._replace(prompt=row.prompt[:-1]) if isinstance(row.prompt, list) and _last_answer(row) else row


def _read_cases(
    table: Sequence[Sequence[InputRow]],
    columns: dict[str, FieldPath],
    shape: Shape,
    is_json: bool,
    left_out: dict[int, str],
    notes: list[str],
) -> list[Case]:
    reader, cases = CellReader(), []

    def cells_of(row: InputRow) -> list[tuple[str, FieldPath, Any]]:
        if not columns and (answer := _last_answer(row)):
            return [("messages", (), _label_in(answer, is_json))]
        return [(name, path, row.input[name]) for name, path in columns.items() if name in row.input]

    for rows in table:  # A first reading learns how the file writes numbers and dates.
        for _, path, cell in cells_of(rows[0]):
            with suppress(CellError, RecursionError):
                reader.read(cell, shape.inside(path))
    for rows in table:
        values = []
        for name, path, cell in cells_of(rows[0]):
            try:
                values.append((path, reader.read(cell, shape.inside(path))))
            except (CellError, RecursionError) as error:
                left_out[rows[0].line] = f"in '{name}', {error}"
                break
        else:
            asked = [*map(_without_answer, rows)]
            # A missing key of its own expects no value, but a missing object of all values is no label.
            expected = document_of(values, shape) if values or not all(columns.values()) or not columns else {}
            cases.append(Case(rows[0].line, asked, expected))
    if reader.has_split_text:
        notes.append("Some lists were split at commas. If an item has a comma, write the list as JSON or end it with ;")
    return cases


def _scored_fields(cases: Sequence[Case], shape: Shape, skipped: list[FieldPath], notes: list[str]) -> list[FieldPath]:
    """List the innermost fields that some row names and some version has, in the schema's order."""
    named = dict.fromkeys(path for case in cases for path in _leaves(case.expected, shape, ()))
    outer = {path[:end] for path in named for end in range(len(path))}
    paths = [path for path in named if path not in outer and not _is_in(path, skipped)]
    if unknown := [pointer_of(path) for path in paths if not shape.has(path)]:
        notes.append(f"Expected values that no schema has a field for are not scored: {listed(unknown)}.")
    bare = [
        pointer_of(path)
        for parent in sorted(outer)
        for path in ((*parent, name) for name in shape.inside(parent).names)
        if path not in named and path not in outer and not _is_in(path, skipped)
    ]
    if bare:
        notes.append(f"Fields that no row labels are not scored: {listed(bare)}.")

    def place(path: FieldPath) -> list[int]:
        return [[*shape.inside(path[:depth]).names, step].index(step) for depth, step in enumerate(path)]

    return sorted(filter(shape.has, paths), key=place)


def _leaves(value: Any, shape: Shape, path: FieldPath) -> Iterator[FieldPath]:
    """Yield the paths of a label's fields. A list of scalars is one field, and so is an inner map with free keys."""
    if isinstance(value, dict) and value and (shape.names or not path):
        for name, member in value.items():
            yield from _leaves(member, shape.at(name), (*path, name))
    elif isinstance(value, list) and value and shape.at(EACH).names:
        for item in value:
            yield from _leaves(item, shape.at(EACH), (*path, EACH))
    else:
        yield path


def _with_fields(
    cases: Sequence[Case], fields: Sequence[FieldPath], versions: Sequence[Version], skip_empty: bool, notes: list[str]
) -> list[Case]:
    """Say which fields each row labels. An empty value is no label if no reply could match it."""
    emptiable = {
        path
        for path in fields
        if not skip_empty and any(one.shape.has(path) and one.shape.may_be_empty(path) for one in versions)
    }
    labelled, gaps, blank = [], Counter[str](), []
    for case in cases:
        filled = {path for path in fields if not is_empty(value_at(case.expected, path))}
        # A row that is blank where every reply has a value is one that nobody has labelled yet.
        if not filled and (len(emptiable) < len(fields) or case.expected is None):
            blank.append(str(case.line))
            continue
        labelled.append(case._replace(fields=[path for path in fields if path in filled or path in emptiable]))
        gaps.update(pointer_of(path) for path in fields if path not in filled and path not in emptiable)
    if blank:
        notes.append(f"Lines with no expected value are not sent: {listed(blank)}.")
    if gaps and not skip_empty:
        counts = [f"{pointer} ({count})" for pointer, count in gaps.items()]
        notes.append(f"Empty labels of fields that cannot be empty are not scored: {listed(counts)}.")
    return labelled
