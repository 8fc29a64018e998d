"""`guiderail eval`: scores replies to labelled rows, and tells whether a candidate is worse than its baseline."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from guiderail.client import REGISTRY_URL, URL
from guiderail.commands import common
from guiderail.commands.common import CommandError, print_json, reporting_errors, say
from guiderail.commands.evaluation.columns import USUAL_COLUMN
from guiderail.commands.evaluation.findings import BASELINE, CANDIDATE, Criteria, findings_of
from guiderail.commands.evaluation.labels import Case, read_labels
from guiderail.commands.evaluation.page import write_page
from guiderail.commands.evaluation.runs import Run, Settings, Version, prepare, run, warm_up
from guiderail.commands.evaluation.tables import print_findings
from guiderail.commands.rows import Encoding, Template

_STATUSES = {"pass": 0, "error": 1, "loss": 3}  # A mistake on the command line is 2.


def _of_baseline(name: str, metavar: str = "TEXT", **options: Any) -> Any:
    panel = "Baseline: any of these adds one, which is otherwise like the candidate"
    options.setdefault("help", f"Its own --{name}.")
    return typer.Option(f"--baseline-{name}", metavar=metavar, rich_help_panel=panel, **options)


def _of_scoring(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Scoring", **options)


def _share(value: float) -> float:
    if not 0 < value < 1:
        raise typer.BadParameter("it must be above 0 and below 1")
    return value


@reporting_errors()
def evaluate(
    file: Annotated[Path, typer.Argument(help="CSV or JSON Lines, with a prompt and expected values in each row.")],
    schema: common.SchemaFile = None,
    registry: common.Registered = None,
    template: Template = None,
    system: common.System = None,
    max_tokens: common.MaxTokens = None,
    temperature: common.Temperature = 0,
    seed: common.Seed = None,
    field: common.RequestFields = None,
    baseline_schema: Annotated[Path | None, _of_baseline("schema", "PATH")] = None,
    baseline_registry: Annotated[str | None, _of_baseline("registry")] = None,
    baseline_prompt: Annotated[str | None, _of_baseline("prompt")] = None,
    baseline_system: Annotated[str | None, _of_baseline("system")] = None,
    baseline_field: Annotated[
        list[str] | None, _of_baseline("field", "NAME=VALUE", help="A --field for it alone, such as model=NAME.")
    ] = None,
    baseline_url: Annotated[str | None, _of_baseline("url")] = None,
    baseline_api_key: Annotated[
        str | None, _of_baseline("api-key", help="For --baseline-url.", envvar="GUIDERAIL_BASELINE_API_KEY")
    ] = None,
    expected: Annotated[
        str | None,
        _of_scoring("The column of expected values.", show_default=f"{USUAL_COLUMN}, or those named as fields"),
    ] = None,
    ignore: Annotated[list[str] | None, _of_scoring("A field that is not scored. Repeatable.", metavar="FIELD")] = None,
    skip_empty: Annotated[
        bool, _of_scoring("An empty cell is not labelled. Otherwise it expects no value.", "--skip-empty")
    ] = False,
    exact: Annotated[bool, _of_scoring("Case, spacing and the order of a list count.", "--exact")] = False,
    alpha: Annotated[float, _of_scoring("The chance of a false alarm, over all fields.", callback=_share)] = 0.05,
    min_accuracy: Annotated[float | None, _of_scoring("A field below this is a loss.", min=0, max=1)] = None,
    precision: Annotated[float, _of_scoring("What a confidence threshold should reach.", callback=_share)] = 0.95,
    worst: Annotated[int, typer.Option(min=0, help="How many of the worst rows to show.")] = 5,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report.", dir_okay=False)] = None,
    concurrency: common.Concurrency = 32,
    encoding: Encoding = None,
    url: common.Url = URL,
    registry_url: common.RegistryUrl = REGISTRY_URL,
    api_key: common.ApiKey = None,
    as_json: common.AsJson = False,
) -> None:
    """Score replies to labelled rows, or compare two versions. It exits with 3 for a loss, and 1 for an error."""
    if report:
        _check_report(report, [file, schema, baseline_schema])
    settings = {CANDIDATE: Settings(schema, registry, template, system, field or [], url, api_key)}
    own = baseline_schema, baseline_registry, baseline_prompt, baseline_system, baseline_field, baseline_url
    if any(flag is not None for flag in own):
        if "" in (baseline_registry, baseline_url):  # As a script passes a variable that is not set.
            raise CommandError("--baseline-registry and --baseline-url cannot be empty")
        baseline = Settings(
            *((baseline_schema, baseline_registry) if baseline_schema or baseline_registry else (schema, registry)),
            template if baseline_prompt is None else baseline_prompt,
            system if baseline_system is None else baseline_system,
            [*(field or ()), *(baseline_field or ())],
            baseline_url or url,
            (baseline_url and baseline_api_key) or api_key,
        )
        settings = {BASELINE: baseline, **settings}
    shared = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    versions = [prepare(role, one, file, encoding, (registry_url, api_key), shared) for role, one in settings.items()]
    labels = read_labels(versions, expected, ignore or [], skip_empty)
    for line, error in labels.left_out.items():  # Said at once, since the user may rather stop and mend them.
        say(f"line {line} is left out: {error}", stderr=True)
    runs = asyncio.run(_run_all(versions, labels.cases, concurrency))
    findings = findings_of(labels, versions, runs, Criteria(exact, alpha, precision, min_accuracy, worst))
    for one in findings["errors"]:
        if one["line"] not in labels.left_out:
            say(f"line {one['line']}, {one['version'] or 'left out'}: {one['error']}", stderr=True)
    (print_json if as_json else print_findings)(findings)
    if report:
        write_page(findings, file.name, report)
    raise typer.Exit(_STATUSES[findings["outcome"]])


def _check_report(report: Path, inputs: Sequence[Path | None]) -> None:
    """Refuse a report that cannot be written, before the time for the runs is spent."""
    if not report.parent.is_dir():
        raise CommandError(f"{report.parent} is not a folder, so the report cannot be written")
    if report.exists() and any(path and report.samefile(path) for path in inputs):
        raise CommandError("the report cannot be one of the input files")


async def _run_all(versions: Sequence[Version], cases: Sequence[Case], concurrency: int) -> list[Run]:
    """Run the versions one after the other, so that each has the server to itself."""
    rows = list(zip(*(case.rows for case in cases), strict=True))
    ready = [await warm_up(version, own[0]) for version, own in zip(versions, rows, strict=True)]
    return [await run(version, own, concurrency) for version, own in zip(ready, rows, strict=True)]
