"""Sends the labelled rows under one version of the settings, and times them."""

import secrets
import time
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

from guiderail.commands.common import CommandError, progress_bar
from guiderail.commands.evaluation.shapes import Shape
from guiderail.commands.fields import with_fields
from guiderail.commands.files import constraint_of, pinned_version
from guiderail.commands.openai_batch import BatchRequest
from guiderail.commands.results import Result, key_of
from guiderail.commands.rows import InputRow, read_rows
from guiderail.commands.sending import BatchJob, Sender
from guiderail.http import ApiError, Json


class Settings(NamedTuple):
    """The flags in which a baseline may differ from its candidate."""

    schema: Path | None
    registry: str | None
    template: str | None
    system: str | None
    assignments: Sequence[str]  # Those of `--field`.
    url: str
    api_key: str | None


class Version(NamedTuple):
    """One way to ask: its settings, with a registered version pinned, and the rows and request that they make."""

    role: str  # "baseline" or "candidate".
    settings: Settings
    rows: list[InputRow]
    fields: Json
    shape: Shape
    is_json: bool


class Run(NamedTuple):
    results: list[Result]
    seconds: float


def prepare(
    role: str, settings: Settings, file: Path, encoding: str | None, registry: tuple[str, str | None], shared: Json
) -> Version:
    """Read a version's grammar and make its prompts.

    `registry` is the URL and key of the registry, and `shared` has the request fields that both versions start from.
    """
    if not (constraint := constraint_of(settings.schema, settings.registry)):
        raise CommandError("give --schema or --registry")
    text = constraint.get("json")
    if settings.registry:
        constraint["registry"], text = pinned_version(settings.registry, *registry)
        settings = settings._replace(registry=constraint["registry"])
    rows = read_rows(file, settings.template, encoding, nan_is_null=True)
    if any(isinstance(row.prompt, BatchRequest) for row in rows):
        raise CommandError(f"{file} is a Batch file; give rows with a prompt or messages, and expected values")
    fields = with_fields({"structured_outputs": constraint, "field_confidence": True, **shared}, settings.assignments)
    shape = Shape.of(text, lambda reference: pinned_version(reference, *registry)[1])
    return Version(role, settings, rows, fields, shape, text is not None)


async def warm_up(version: Version, row: InputRow) -> Version:
    """Send one row, so that a mistake shows before any run, and no run is timed while its grammar compiles.

    A server that refuses `field_confidence` is asked without it from here on.
    """
    try:
        (result,) = [one async for one in _sender(version, [row]).results([key_of(row, {})], 0, 1)]
        refusal = result.error
    except ApiError as error:
        if "field_confidence" not in (refusal := f"{error.param} {error}") or "field_confidence" not in version.fields:
            raise
    if "field_confidence" not in refusal or "field_confidence" not in version.fields:
        return version
    fields = {name: value for name, value in version.fields.items() if name != "field_confidence"}
    return await warm_up(version._replace(fields=fields), row)


async def run(version: Version, rows: Sequence[InputRow], concurrency: int) -> Run:
    keys, results = [key_of(row, {"role": version.role}) for row in rows], []
    with progress_bar() as progress:
        bar, sender, start = progress.add_task(version.role, total=len(rows)), _sender(version, rows), time.monotonic()
        async with aclosing(sender.results(keys, 0, concurrency)) as replies:
            async for result in replies:
                results.append(result)
                progress.advance(bar)
        return Run(results, time.monotonic() - start)


def _sender(version: Version, rows: Sequence[InputRow]) -> Sender:
    # With a salt of its own, the second version is not sped up by what the first left in the server's cache.
    fields, settings = {"cache_salt": secrets.token_hex(16)} | version.fields, version.settings
    return Sender(BatchJob(rows, fields, settings.system, True, version.is_json), settings.url, settings.api_key)
