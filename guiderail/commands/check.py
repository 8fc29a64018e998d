"""`guiderail check`: compiles a grammar with no server, and prints its report."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

from guiderail.commands import common
from guiderail.commands.common import CommandError, needing_extra, print_json, reporting_errors, say
from guiderail.commands.files import read_text
from guiderail.exchanges import schema_type
from guiderail.http import Json

_OTHER_DIALECT = {"LARK": "GUIDANCE", "GUIDANCE": "LARK"}


@reporting_errors()
def check(
    file: Annotated[
        Path, typer.Argument(help="A JSON Schema in JSON or YAML, or a .lark, .guidance, .gbnf or .regex file.")
    ],
    kind: common.SchemaType = None,
    text: Annotated[str | None, typer.Option(help="Say whether the grammar allows this text.")] = None,
    text_file: Annotated[Path | None, typer.Option(help="The same, for a file without its last line break.")] = None,
    samples: Annotated[int, typer.Option(min=0, max=100, help="Random texts to show.")] = 3,
    seed: int = 0,
    whitespace: Annotated[
        Literal["spaced", "compact", "flexible"] | None, typer.Option(show_default="spaced; flexible for --text")
    ] = None,
    key_order: Annotated[
        Literal["auto", "declared", "any"] | None, typer.Option(show_default="declared; auto for --text")
    ] = None,
    extra_keys: Literal["auto", "allow", "declared"] = "auto",
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    as_json: common.AsJson = False,
) -> None:
    """Compile a grammar, with no server. It exits with 1 if the grammar is refused or the text does not match."""
    if text is not None and text_file:
        raise CommandError("give --text or --text-file, not both")
    data, kind_of_file = file.read_bytes(), kind or schema_type(file)
    if text_file:  # Whitespace around a JSON document is not a part of it.
        text = (
            read_text(text_file).strip(" \t\n") if kind_of_file == "JSON" else read_text(text_file).removesuffix("\n")
        )
    with needing_extra("compiler"):
        from compiler_service import GrammarError
        from compiler_service.analysis import inspection
        from compiler_service.frontends import sources
    style = {"whitespace": whitespace, "key_order": key_order, "extra_keys": extra_keys}
    try:
        source = sources.read_source(data, kind_of_file)
        found = inspection.inspect(source, style, text=text, samples=samples, seed=seed)
    except GrammarError as error:
        if other := _OTHER_DIALECT.get(kind_of_file):
            with suppress(GrammarError):
                inspection.inspect(sources.read_source(data, other), style)
                error.reason += f"; it compiles with --type {other.lower()}"
        _refuse(file, error, as_json)
    if as_json:
        print_json(found)
    else:
        print_report(found["report"])
        _print_texts(found["samples"], found["match"])
    raise typer.Exit(
        bool(found["match"] and not found["match"]["matches"]) or (strict and bool(found["report"]["warnings"]))
    )


def print_report(report: Json) -> None:
    sizes = f"{report['states']:,} states, {report['snapshot_bytes']:,} bytes"
    say(f"{sizes}, {1e3 * report['compile_seconds']:,.0f} ms to compile, {report['forced_share']:.0%} forced")
    for name, label, style in (("warnings", "warning", "yellow"), ("wide", "wide", "cyan")):
        for finding in report[name]:
            say(f"{label}: {finding['place']}: {finding['message']}", style)


def _print_texts(samples: list[str], match: Json | None) -> None:
    for sample in samples:
        say(f"sample: {sample}")
    if match and match["matches"]:
        say("the text matches", "green")
    elif match:
        say(
            f"the text stops matching at line {match['line']}, column {match['column']}: expected {match['expected']}",
            "red",
        )


def _refuse(file: Path, error: Any, as_json: bool) -> NoReturn:
    """Print a grammar's error, in the form that editors link to or as JSON, and exit with 1."""
    if as_json:
        print_json(
            {"error": {"message": error.reason, **{key: getattr(error, key) for key in ("pointer", "line", "column")}}}
        )
    else:
        place = f":{error.line}:{error.column}" if error.line else "" if error.pointer is None else f"#{error.pointer}"
        say(f"{file}{place}: {error.reason}", stderr=True)
    raise typer.Exit(1)
