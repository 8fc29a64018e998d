"""`guiderail batch`: sends each row of a file to a server, and writes results from which a run can resume."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, nullcontext, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, get_args

import typer

from guiderail.client import REGISTRY_URL, URL
from guiderail.commands import common
from guiderail.commands.common import CommandError, print_json, progress_bar, reporting_errors, say
from guiderail.commands.fields import with_fields
from guiderail.commands.files import constraint_of, pinned_version
from guiderail.commands.openai_batch import BatchRequest, is_request
from guiderail.commands.results import (
    Csv,
    JsonLines,
    OpenAiLines,
    OutputFormat,
    Result,
    Status,
    key_of,
    open_locked,
    progress_in,
)
from guiderail.commands.rows import Encoding, InputRow, Template, read_rows
from guiderail.commands.sending import BatchJob, Sender

_Format = Literal["jsonl", "csv", "openai"]


@reporting_errors()
def batch(
    file: Annotated[Path, typer.Argument(help="JSON Lines, CSV, a .txt of prompts, or an OpenAI Batch file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .csv, or JSON Lines. A run resumes where this ends.")
    ] = None,
    output_format: Annotated[
        _Format | None,
        typer.Option("--format", help="Of the results.", show_default="csv for a .csv, openai for a Batch file"),
    ] = None,
    schema: common.SchemaFile = None,
    registry: common.Registered = None,
    template: Template = None,
    system: common.System = None,
    max_tokens: common.MaxTokens = None,
    temperature: Annotated[float | None, typer.Option(min=0, show_default="0, or a Batch file's own")] = None,
    seed: common.Seed = None,
    field: common.RequestFields = None,
    min_confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="Mark a row as doubtful if a value's confidence is below this.")
    ] = None,
    concurrency: common.Concurrency = 32,
    encoding: Encoding = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, and replace the output.")] = False,
    url: common.Url = URL,
    registry_url: common.RegistryUrl = REGISTRY_URL,
    api_key: common.ApiKey = None,
    as_json: common.AsJson = False,
) -> None:
    """Send each row of a file through a schema, or each request of a Batch file. It exits with 1 if any failed."""
    constraint = constraint_of(schema, registry)
    if output and output.exists() and output.samefile(file):
        raise CommandError("the output cannot be the input file")
    rows, text = read_rows(file, template, encoding), constraint.get("json")
    is_batch_file = _is_batch_file(file, rows)
    if is_batch_file and system:
        raise CommandError("--system cannot be used with a Batch file, whose lines have their own messages")
    if not (is_batch_file or constraint):
        raise CommandError("give --schema or --registry")
    if registry:
        constraint["registry"], text = pinned_version(registry, registry_url, api_key)
    fields = {"structured_outputs": constraint, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    if is_batch_file:
        fields = {name: value for name, value in fields.items() if value not in (None, {})}
    else:
        fields["temperature"] = temperature or 0.0
    fields, marking = with_fields(fields, field), {}
    if min_confidence is not None:  # Without the flag, a key stays what earlier releases made it.
        fields["field_confidence"], marking = True, {"min_confidence": min_confidence}
    keys = [key_of(row, fields | {"system": system} | marking) for row in rows]
    output_format = output_format or _usual_format(output, is_batch_file)
    with open_locked(output) if output else nullcontext(sys.stdout.buffer) as stream:
        written = stream.read() if output and not overwrite else b""
        formatter = _formatter(output_format, rows, text, written, fields.get("field_confidence") is True)
        end, counts = progress_in(written, formatter, keys)
        if output:
            stream.truncate(end)
        stream.write(b"" if end else formatter.header)
        sender = Sender(
            BatchJob(rows, fields, system, bool(constraint), text is not None, min_confidence), url, api_key
        )
        asyncio.run(_write(sender.results(keys, counts.total(), concurrency), rows, keys, formatter, stream, counts))
    if as_json and output:
        statuses = (status for status in get_args(Status) if marking or status != "doubtful")
        print_json({"rows": len(rows), **{status: counts[status] for status in statuses}})
    else:
        overruled = f"{counts['overruled']} overruled by the schema, " * bool(counts["overruled"])
        sound = f"{counts['ok']} ok, " + f"{counts['doubtful']} doubtful, " * bool(marking)
        say(f"{sound}{overruled}{counts['closed']} closed early, {counts['error']} failed", stderr=True)
    raise typer.Exit(bool(counts["error"]))


def _is_batch_file(file: Path, rows: Sequence[InputRow]) -> bool:
    """Tell whether the lines are whole requests. Those take other defaults than prompts, so a mix is refused."""
    lines = {isinstance(row.prompt, BatchRequest): row.line for row in reversed(rows) if not row.error}
    if len(lines) > 1:
        raise CommandError(f"{file}: line {lines[True]} is a request of a Batch file, but line {lines[False]} is not")
    return True in lines if lines else any(is_request(row.input) for row in rows)


def _usual_format(output: Path | None, is_batch_file: bool) -> _Format:
    return "csv" if output and output.suffix.lower() == ".csv" else "openai" if is_batch_file else "jsonl"


def _formatter(
    output_format: _Format, rows: Sequence[InputRow], schema: str | None, written: bytes, has_confidence: bool
) -> OutputFormat:
    if output_format == "csv":
        return Csv(rows, _properties(schema), written, has_confidence)
    return OpenAiLines() if output_format == "openai" else JsonLines()


def _properties(schema: str | None) -> list[str]:
    with suppress(ValueError, RecursionError):  # The server says what is wrong with it.
        match json.loads(schema or "null"):
            case {"properties": dict(properties)}:
                return list(properties)
    return []


async def _write(
    results: AsyncGenerator[Result],
    rows: Sequence[InputRow],
    keys: Sequence[str],
    formatter: OutputFormat,
    stream: BinaryIO,
    counts: Counter[str],
) -> None:
    with progress_bar(is_hidden=stream.isatty()) as progress:
        bar = progress.add_task("rows", total=len(rows), completed=counts.total())
        async with aclosing(results):
            async for result in results:
                row = rows[index := counts.total()]
                stream.write(formatter.record(row, result, keys[index]))
                stream.flush()
                counts[result.status] += 1
                progress.advance(bar)
                if result.error:
                    progress.console.print(common.escape_controls(f"line {row.line}: {result.error}"))
