"""The flags that the commands share, and how they print and fail."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from guiderail.http import ApiError

Url = Annotated[str, typer.Option(envvar="GUIDERAIL_URL", help="The inference API.")]
RegistryUrl = Annotated[str, typer.Option(envvar="GUIDERAIL_REGISTRY_URL", help="The registry.")]
ApiKey = Annotated[str | None, typer.Option(envvar="GUIDERAIL_API_KEY", help="If the server has keys.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
SchemaType = Annotated[
    Literal["JSON", "LARK", "GUIDANCE", "GBNF", "REGEX"] | None,
    typer.Option("--type", case_sensitive=False, help="JSON covers YAML.", show_default="by the file's suffix"),
]
SchemaFile = Annotated[
    Path | None, typer.Option("--schema", help="A JSON Schema, or a .lark, .guidance, .gbnf or .regex file.")
]
Registered = Annotated[str | None, typer.Option("--registry", help="A registered version, such as ticket/latest.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, show_default="the remaining context")]
Temperature = Annotated[float, typer.Option(min=0)]
Seed = Annotated[int | None, typer.Option()]
RequestFields = Annotated[
    list[str] | None,
    typer.Option(
        "--field",
        metavar="NAME=VALUE",
        help="Any field of the request, such as top_p=0.9 or structured_outputs.whitespace=spaced. Repeatable.",
    ),
]
Concurrency = Annotated[int, typer.Option(min=1, help="Requests at once.")]

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


class CommandError(Exception):
    """A command cannot go on. The message is all that the user needs."""


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def escape_controls(text: str) -> str:
    """Escape control characters, since text from a schema or a model must not steer the terminal."""
    return text.translate(_CONTROLS).encode(errors="backslashreplace").decode()


def say(text: str, style: str | None = None, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(escape_controls(text), style=style)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value))


def print_table(headings: list[str], rows: list[list[Any]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(escape_controls(str(cell)) for cell in row))
    console().print(table)


def progress_bar(*, is_hidden: bool = False) -> Progress:
    """Make a bar that counts rows on standard error, if that is a terminal."""
    errors, columns = console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=errors, disable=is_hidden or not errors.is_terminal, redirect_stdout=False)


def fail(message: str) -> NoReturn:
    """Print one line on standard error, and exit with 1."""
    typer.echo(f"guiderail: {escape_controls(message)}", err=True)
    raise typer.Exit(1)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turn an error that a user can put right into one line, and exit. It also works as a decorator."""
    try:
        yield
    except (ApiError, CommandError) as error:
        fail(str(error))
    except UnicodeError as error:
        fail(f"an argument or the input is not usable text: {error}")
    except BrokenPipeError:
        raise
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into a line that names the extra to install, and exit."""
    try:
        yield
    except ModuleNotFoundError as error:
        fail(f"{error.name} is not installed; this needs Guiderail's '{extra}' extra")
