"""`guiderail bench`: measures plain and constrained replies to the same prompts."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from guiderail.client import URL, server_root
from guiderail.commands import common
from guiderail.commands.common import CommandError, print_json, print_table, reporting_errors, say
from guiderail.commands.fields import with_fields
from guiderail.commands.files import constraint_of, messages_of
from guiderail.commands.openai_batch import BatchRequest
from guiderail.commands.rows import Encoding, Template, read_rows
from guiderail.http import ApiError, Http, Json

_COLUMNS = {"tokens_per_second": ".1f", "requests_per_second": ".2f", "p95_seconds": ".2f", "invalid_rate": ".1%"}
# These request fields need a constraint, and so go with the constrained requests only.
_OF_CONSTRAINTS = ("structured_outputs", "task_kind", "relaxed_fields", "tail", "schema_in_prompt")


class _Sample(NamedTuple):
    text: str | None  # None if the request failed.
    tokens: int
    seconds: float


@reporting_errors()
def bench(
    file: Annotated[Path, typer.Argument(help="Prompts, as `batch` reads them.")],
    schema: Annotated[Path, typer.Option(help="A JSON Schema.")],
    template: Template = None,
    system: common.System = None,
    requests: Annotated[
        int | None, typer.Option(min=2, help="Of each kind.", show_default="the file's, to 256")
    ] = None,
    concurrency: common.Concurrency = 32,
    max_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: common.Temperature = 0,
    model: Annotated[str | None, typer.Option(show_default="the first that the server lists")] = None,
    field: common.RequestFields = None,
    encoding: Encoding = None,
    url: Annotated[str, typer.Option(envvar="GUIDERAIL_URL", help="Any OpenAI-compatible server.")] = URL,
    api_key: common.ApiKey = None,
    as_json: common.AsJson = False,
) -> None:
    """Compare plain and constrained replies to your own prompts, on any server."""
    parsed, is_valid = _load_validator(schema)
    prompts = []
    for row in read_rows(file, template, encoding):
        prompt = row.prompt.body.get("messages") if isinstance(row.prompt, BatchRequest) else row.prompt
        if row.error or not prompt:
            say(f"line {row.line} is left out: {row.error or 'it has no messages'}", stderr=True)
        else:
            prompts.append(messages_of(prompt, system))
    if not prompts:
        raise CommandError(f"{file} has no usable row")
    prompts = list(islice(cycle(prompts), requests or min(max(len(prompts), 2), 256)))
    plain: Json = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    form: Json = {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": parsed}}}
    plain = with_fields(plain, field)
    form |= {name: plain.pop(name) for name in _OF_CONSTRAINTS if name in plain}
    runs = asyncio.run(_compare(f"{server_root(url)}/v1", api_key, prompts, plain, form, concurrency))
    figures = {kind: _figures(*run, is_valid) for kind, run in runs.items()}
    if as_json:
        return print_json(figures)
    cells = [
        [kind, *(format(own[name], how) for name, how in _COLUMNS.items()), own["failed"]]
        for kind, own in figures.items()
    ]
    return print_table(["", "tokens/s", "requests/s", "P95 seconds", "invalid", "failed"], cells)


def _load_validator(path: Path) -> tuple[Json, Callable[[str], bool]]:
    """Read a JSON Schema. Return it, and a function that tells whether a text fits it."""
    from jsonschema import Draft202012Validator, SchemaError, validators  # It takes long to import.
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        schema = json.loads(constraint_of(path, None)["json"])
        kind = validators.validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
    except SchemaError as error:
        place = "".join(f"/{step}" for step in error.path)
        raise CommandError(f"{path} is not a JSON Schema: {error.message} (at #{place})") from None
    except (KeyError, TypeError, ValueError) as error:
        raise CommandError(f"{path} is not a JSON Schema: {error}") from None
    validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)  # It fetches nothing.

    def is_valid(text: str) -> bool:
        try:
            return bool(validator.is_valid(json.loads(text)))
        except ValueError:
            return False
        except Unresolvable as error:
            raise CommandError(f"{path} must hold all that it refers to: {error}") from None

    return schema, is_valid


async def _compare(
    root: str, api_key: str | None, prompts: Sequence[list[Json]], plain: Json, form: Json, concurrency: int
) -> dict[str, tuple[list[_Sample], float]]:
    """Send the prompts both plain and constrained, and return each kind's samples and seconds.

    Each kind goes first on half of the prompts, so that a prefix cache helps both alike.
    """
    http, semaphore = Http(api_key, 3600), asyncio.Semaphore(concurrency)

    async def ask(messages: list[Json], fields: Json, *, may_fail: bool = True) -> _Sample:
        async with semaphore:
            start = time.perf_counter()
            try:
                reply = await http.acall("POST", f"{root}/chat/completions", json={"messages": messages, **fields})
            except ApiError:
                if may_fail:
                    return _Sample(None, 0, 0)
                raise
            text = reply["choices"][0]["message"]["content"] or ""
            return _Sample(text, reply["usage"]["completion_tokens"], time.perf_counter() - start)

    try:
        plain = plain | {"model": plain["model"] or (await http.acall("GET", f"{root}/models"))["data"][0]["id"]}
        kinds, half = {"plain": plain, "constrained": plain | form}, len(prompts) // 2
        await ask(prompts[0], kinds["constrained"], may_fail=False)  # It compiles the schema.
        samples, seconds = {kind: list[_Sample]() for kind in kinds}, dict.fromkeys(kinds, 0.0)
        for part, order in ((prompts[:half], list(kinds)), (prompts[half:], list(kinds)[::-1])):
            for kind in order:
                start = time.perf_counter()
                samples[kind] += await asyncio.gather(*(ask(messages, kinds[kind]) for messages in part))
                seconds[kind] += time.perf_counter() - start
        return {kind: (samples[kind], seconds[kind]) for kind in kinds}
    except (LookupError, TypeError):
        raise CommandError(f"{root} does not answer as OpenAI's API does") from None
    finally:
        await http.aclose()


def _figures(samples: list[_Sample], seconds: float, is_valid: Callable[[str], bool]) -> Json:
    texts = [sample.text for sample in samples if sample.text is not None]
    if not texts:
        raise CommandError("every request failed")
    times = sorted(sample.seconds for sample in samples if sample.text is not None)
    return {
        "tokens_per_second": sum(sample.tokens for sample in samples) / seconds,
        "requests_per_second": len(texts) / seconds,
        "p95_seconds": times[-(len(times) // 20) - 1],
        "invalid_rate": sum(not is_valid(text) for text in texts) / len(texts),
        "failed": len(samples) - len(texts),
    }
