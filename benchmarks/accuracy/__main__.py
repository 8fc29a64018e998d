"""Asks servers for replies to labelled cases, and prints how many are right and which differ from the free reply."""

import asyncio
import json
import statistics
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from benchmarks.accuracy import labelled, stated
from benchmarks.accuracy.asking import Run, Server, ask
from benchmarks.accuracy.cases import Case, first_json
from benchmarks.workload import server_parts

FREE = "free"
_LABELLED = ("calls", "slots", "few-shot")
_TASKS = (*_LABELLED, "stated")


def main(
    data: Annotated[Path, typer.Argument(exists=True, help="Labelled cases, as .jsonl.xz.")],
    servers: Annotated[
        list[str] | None, typer.Argument(help="NAME=URL, then optionally a space and more fields as JSON.")
    ] = None,
    free: Annotated[str | None, typer.Option(help="The URL of a server to ask with no constraint.")] = None,
    task: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(_TASKS)}.", show_default="all")] = None,
    every: Annotated[int, typer.Option(min=1, help="Take one labelled case in so many.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1)] = 32,
    keep: Annotated[Path | None, typer.Option(help="A file that gathers the replies of several runs.")] = None,
    differences: Annotated[bool, typer.Option(help="Print each case that a constraint has changed.")] = False,
) -> None:
    if unknown := set(task or ()).difference(_TASKS):
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(_TASKS)}")
    known = [*labelled.cases(data), *stated.cases()]
    tasks = {
        name: [case for case in known if case.task == name][:: every if name in _LABELLED else 1]
        for name in task or _TASKS
    }
    given = [f"{FREE}={free}"] * bool(free) + (servers or [])
    asked = [Server(name, url, json.loads(extra), name == FREE) for name, url, extra in map(server_parts, given)]
    runs = [Run(**json.loads(line)) for line in keep.read_text().splitlines()] if keep and keep.exists() else []
    for cases, server in product(filter(None, tasks.values()), asked):
        runs.append(asyncio.run(ask(server, cases, concurrency)))
        if keep:
            keep.write_text("".join(json.dumps(run._asdict()) + "\n" for run in runs))
    _report({(run.task, run.server): run for run in runs}, tasks, differences)


def _report(runs: dict[tuple[str, str], Run], tasks: dict[str, list[Case]], differences: bool) -> None:
    table = Table("task", "server", "cases", "% right or F1", "free answers kept", "requests/s", box=None)
    scores: dict[str, list[float]] = {}
    for (task, server), run in sorted(runs.items()):
        if not (cases := [case for case in tasks.get(task, ()) if case.id in run.replies]):
            continue
        score, kept = _f1(cases, run), ""
        scores.setdefault(server, []).extend([score] * (task in _LABELLED))
        if server != FREE and (free := runs.get((task, FREE))):
            owed = [case for case in cases if _is_owed(case, free.replies.get(case.id, ""))]
            lost = [case for case in owed if not _is_kept(case, free.replies[case.id], run.replies[case.id])]
            kept = f"{len(owed) - len(lost)} of {len(owed)}"
            for case in lost if differences else ():
                print(f"{task} {case.id}\n  {FREE}: {free.replies[case.id]!r}\n  {server}: {run.replies[case.id]!r}")
        table.add_row(task, server, str(len(cases)), f"{score:.1f}", kept, f"{len(run.replies) / run.seconds:.2f}")
    for server, own in scores.items():
        if len(own) == len(_LABELLED):
            table.add_row("labelled, mean", server, "", f"{statistics.mean(own):.1f}")
    Console(width=120, markup=False).print(table)


def _f1(cases: Sequence[Case], run: Run) -> float:
    scores = (case.score(first_json(run.replies[case.id])) for case in cases)
    right, given, wanted = map(sum, zip(*scores, strict=True))
    return float(200 * right / (given + wanted))


def _is_owed(case: Case, free: str) -> bool:
    """Whether the free reply holds an answer that a constraint has to keep."""
    return all(text.casefold() in free.casefold() for text in case.stated) if case.stated else case.is_valid(free)


def _is_kept(case: Case, free: str, constrained: str) -> bool:
    value = first_json(constrained)
    return bool(value == first_json(free) or (case.stated and case.score(value).right))


if __name__ == "__main__":
    typer.run(main)
