"""Checks `guiderail eval` with a trained model: it must find no loss in a version against itself, and a planted one.

The rows are the slots of `benchmarks.accuracy`, after three examples. docs/accuracy.md describes and credits the data.
"""

import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.accuracy import labelled
from benchmarks.accuracy.cases import Json

_INTENTS = ("AddToPlaylist", "RateBook")  # One schema holds the slots of both.


def main(
    data: Annotated[Path, typer.Argument(exists=True, help="Labelled cases, as .jsonl.xz.")],
    url: str = "http://127.0.0.1:8000",
    field: Annotated[str, typer.Option(help="The slot that the worse version cuts short.")] = "playlist",
    max_length: int = 3,
    reports: Annotated[Path | None, typer.Option(exists=True, help="A folder for the HTML reports.")] = None,
) -> None:
    rows, properties = _rows(data)
    if field not in properties:
        raise typer.BadParameter(f"{field} is not one of {', '.join(properties)}")
    versions = {"same": properties, "worse": properties | {field: {"type": "string", "maxLength": max_length}}}
    found = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "slots.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for version, own in versions.items():
            schema = {"type": "object", "properties": own, "additionalProperties": False}
            (folder / f"{version}.json").write_text(json.dumps(schema))
            found[version] = _compare(folder, version, url, (reports or folder) / f"{version}.html")
    is_even = all(one["verdict"] == "noise" for one in found["same"]["fields"]) and found["same"]["outcome"] == "pass"
    raise typer.Exit(not (is_even and f"/{field}" in found["worse"]["lost_fields"]))


def _rows(data: Path) -> tuple[list[Json], Json]:
    """Return the rows for `eval`, and the properties of their schema."""
    with lzma.open(data) as lines:
        labels = {row["id"]: row for row in map(json.loads, lines) if row.get("intent") in _INTENTS}
    cases = [case for case in labelled.cases(data) if case.task == "few-shot" and case.id in labels]
    rows = [{"messages": case.messages, "expected": labels[case.id]["fields"]} for case in cases]
    return rows, {name: {"type": "string"} for row in labels.values() for name in row["names"]}


def _compare(folder: Path, version: str, url: str, report: Path) -> Json:
    flags = {"schema": folder / f"{version}.json", "baseline-schema": folder / "same.json", "max-tokens": 200}
    words = (f"--{name}={value}" for name, value in (flags | {"url": url, "report": report}).items())
    command = [sys.executable, "-m", "guiderail", "eval", str(folder / "slots.jsonl"), "--json", *words]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if not done.stdout:
        raise typer.Exit(done.returncode)
    findings: Json = json.loads(done.stdout)
    print(f"{version}: {findings['rows']} rows, {len(findings['fields'])} fields, exit status {done.returncode}")
    for one in (*findings["fields"], {"field": "whole row", **findings["whole_row"]}):
        change, old, new = one["difference"], one["baseline"], one["candidate"]
        print(
            f"  {one['field']:30} right {old['right']:3} > {new['right']:3}, overruled {new['overruled']:3}, "
            f"gained {change['gained']:3}, lost {change['lost']:3}, "
            f"p {change['adjusted_p_value']:.2g}: {one['verdict']}"
        )
    return findings


if __name__ == "__main__":
    typer.run(main)
