"""`guiderail batch`."""

import asyncio
import json
import sys
from collections import Counter, deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, get_args

import typer
from rich.progress import MofNCompleteColumn, Progress

from guiderail.client import REGISTRY_URL, URL, server_root
from guiderail.commands import common
from guiderail.commands.common import CommandError, console, print_json, reporting, say
from guiderail.commands.fields import with_fields
from guiderail.commands.files import constraint_of, messages_of
from guiderail.commands.results import Csv, JsonLines, Layout, Result, Status, key_of, progress_in
from guiderail.commands.rows import Encoding, Row, Template, read_rows
from guiderail.exchanges import subject_url, version_of
from guiderail.http import ApiError, AsyncHttp, Http, Json

_PAUSES = (0.5, 1, 2, 4, 8)  # Seconds, before each new try at a server that is full or away.
_AHEAD = 8  # Times the concurrency: how many rows may be begun while the first unwritten one is slow.


@reporting()
def batch(
    file: Annotated[Path, typer.Argument(help="JSON Lines, CSV, or a .txt with a prompt on each line.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .csv, or JSON Lines. A run resumes where this ends.")
    ] = None,
    schema: common.SchemaFile = None,
    registry: common.Registered = None,
    template: Template = None,
    system: common.System = None,
    max_tokens: common.MaxTokens = None,
    temperature: common.Temperature = 0,
    seed: common.Seed = None,
    field: common.RequestFields = None,
    concurrency: common.Concurrency = 32,
    encoding: Encoding = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, and replace the output.")] = False,
    url: common.Url = URL,
    registry_url: common.RegistryUrl = REGISTRY_URL,
    api_key: common.ApiKey = None,
    as_json: common.AsJson = False,
) -> None:
    """Send each row of a file through a schema. It exits with 1 if any row failed."""
    if not (constraint := constraint_of(schema, registry)):
        raise CommandError("give --schema or --registry")
    if output and output.exists() and output.samefile(file):
        raise CommandError("the output cannot be the input file")
    rows, text = read_rows(file, template, encoding), constraint.get("json")
    if registry:
        constraint["registry"], text = _pinned(registry, registry_url, api_key)
    fields = {"structured_outputs": constraint, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    fields = with_fields(fields, field)
    keys = [key_of(row, fields | {"system": system}) for row in rows]
    is_csv = output and output.suffix.lower() == ".csv"
    written = output.read_bytes() if output and output.exists() and not overwrite else b""
    layout: Layout = Csv(rows, _properties(text), written) if is_csv else JsonLines()
    sender = _Sender(f"{server_root(url)}/v1/chat/completions", api_key, fields, system, text is not None)
    with ExitStack() as stack:
        stream, counts = sys.stdout.buffer, Counter[str]()
        if output:
            end, counts = progress_in(written, layout, keys)
            stream = stack.enter_context(output.open("ab"))
            stream.truncate(end)
            stream.write(b"" if end else layout.header)
        asyncio.run(_write(sender.results(rows[counts.total() :], concurrency), rows, keys, layout, stream, counts))
    if as_json and output:
        print_json({"rows": len(rows), **{status: counts[status] for status in get_args(Status)}})
    else:
        overruled = f"{counts['overruled']} overruled by the schema, " * bool(counts["overruled"])
        say(f"{counts['ok']} ok, {overruled}{counts['closed']} closed early, {counts['error']} failed", stderr=True)
    raise typer.Exit(bool(counts["error"]))


def _pinned(reference: str, registry_url: str, api_key: str | None) -> tuple[str, str | None]:
    """The numbered version, so that one output never mixes two; and its text, if it is a JSON Schema."""
    subject, _, version = reference.rpartition("/")
    if not subject:
        raise CommandError(f"--registry takes SUBJECT/VERSION, such as {reference}/latest")
    found = Http(api_key, 60).call("GET", f"{subject_url(registry_url, subject)}/versions/{version}")
    return version_of(found).reference, found["schema"] if found["schemaType"] == "JSON" else None


def _properties(schema: str | None) -> list[str]:
    with suppress(ValueError, RecursionError):  # The server says what is wrong with it.
        match json.loads(schema or "null"):
            case {"properties": dict(properties)}:
                return list(properties)
    return []


async def _write(
    results: AsyncGenerator[Result],
    rows: Sequence[Row],
    keys: Sequence[str],
    layout: Layout,
    stream: BinaryIO,
    counts: Counter[str],
) -> None:
    errors, columns = console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    is_hidden = not errors.is_terminal or stream.isatty()
    with Progress(*columns, console=errors, disable=is_hidden, redirect_stdout=False) as progress:
        bar = progress.add_task("rows", total=len(rows), completed=counts.total())
        async with aclosing(results):
            async for result in results:
                row = rows[index := counts.total()]
                stream.write(layout.record(row, result, keys[index]))
                stream.flush()
                counts[result.status] += 1
                progress.advance(bar)
                if result.error:
                    errors.print(common.inert(f"line {row.line}: {result.error}"))


class _Sender:
    def __init__(self, url: str, api_key: str | None, fields: Json, system: str | None, is_json: bool) -> None:
        self._url, self._http = url, AsyncHttp(api_key, 3600)
        self._fields, self._system, self._is_json = fields, system, is_json
        self._fails_every_row = ["invalid_grammar", "unsupported_parameter"] + ["budget_too_small"] * bool(
            fields["max_tokens"]
        )

    async def results(self, rows: Sequence[Row], concurrency: int) -> AsyncGenerator[Result]:
        """In the order of the rows. It raises if the fault is not a row's own, so that a later run can resume."""
        gate, begun = asyncio.Semaphore(concurrency), deque[asyncio.Task[Result]]()
        try:
            for row in rows:
                begun.append(asyncio.create_task(self._result(row, gate)))
                if len(begun) > _AHEAD * concurrency:
                    yield await begun.popleft()
            while begun:
                yield await begun.popleft()
        finally:
            for task in begun:
                task.cancel()
            await asyncio.gather(*begun, return_exceptions=True)
            await self._http.close()

    async def _result(self, row: Row, gate: asyncio.Semaphore) -> Result:
        if row.error:
            return Result("error", error=row.error)
        try:
            async with gate:
                (choice,) = (await self._ask(row))["choices"]
        except ApiError as error:
            is_setting = error.code is None and (error.param or "").partition(".")[0] in self._fields
            if error.status not in (400, 413, 500) or error.code in self._fails_every_row or is_setting:
                raise
            return Result("error", error=str(error))
        text, details = choice["message"]["content"] or "", choice["guiderail"]
        if choice["finish_reason"] == "length" and self._fields.get("on_budget") == "cut":
            return Result("error", error="the reply was cut at its budget")
        try:
            output = json.loads(text) if self._is_json and not self._fields.get("tail") else text
        except ValueError:
            return Result("error", error="the reply is not JSON")
        overruled = details.get("overruled_fields") or ()
        status: Status = "closed" if details["closed_early"] else "overruled" if overruled else "ok"
        return Result(status, output, details["closed_fields"], overruled, details["relaxed_violations"])

    async def _ask(self, row: Row) -> Json:
        body, pauses = {"messages": messages_of(row.prompt, self._system), **self._fields}, iter(_PAUSES)
        while True:
            try:
                reply: Json = await self._http.call("POST", self._url, json=body)
                return reply
            except ApiError as error:
                if error.status not in (None, 429, 500, 502, 503, 504) or (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause)
