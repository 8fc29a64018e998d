"""Runs grammar engines over MaskBench, and compares each with the first.

A schema passes if it compiles, each valid instance is allowed through end-of-text, and each invalid one is stopped. Its
instances run twice: cold, just after compiling, and then warm. Each engine has a process of its own, which is replaced
if it crashes or overruns. They take turns schema by schema, so that a change in the machine's speed meets all alike.
"""

import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from benchmarks.mask_engines import ENGINES, Engine, RefusedError, Step
from benchmarks.maskbench import Case, Llama3, cases

OUTCOMES = ("pass", "refused", "allows invalid", "blocks valid", "crash", "time-out")
_SECONDS = 20  # For one schema and all of its instances.
_PRIMER = Case(
    "",
    {"properties": {"a": {"maxLength": 9}, "b": {"uniqueItems": True}}},
    [(True, '{"a": "x", "b": [1, "y"], "c": 1}')],
)


class Result(NamedTuple):
    outcome: str
    first_mask: float = 0.0
    cold: tuple[float, ...] = ()
    warm: tuple[float, ...] = ()


def measure(engine: Engine, tokenizer: Llama3, case: Case) -> Result:
    instances = [(valid, tokenizer.encode(text)) for valid, text in case.instances]
    begun = time.perf_counter()
    try:
        start = engine.compile(case.schema)
    except RefusedError:
        return Result("refused")
    first_mask, cold, warm = time.perf_counter() - begun, list[float](), list[float]()
    wrong = {valid for times in (cold, warm) for valid, tokens in instances if _follow(start, tokens, times) != valid}
    outcome = "allows invalid" if False in wrong else "blocks valid" if wrong else "pass"
    return Result(outcome, first_mask, tuple(cold), tuple(warm))


def _follow(start: Callable[[], Step], tokens: list[int], times: list[float]) -> bool:
    step, clock = start(), time.perf_counter
    for token in tokens:
        begun = clock()
        allowed = step(token)
        times.append(clock() - begun)
        if not allowed:
            return False
    return True


def _work(name: str, parent: Connection) -> None:
    tokenizer = Llama3()
    engine = ENGINES[name](tokenizer)
    with suppress(EOFError):
        while True:
            parent.send(measure(engine, tokenizer, parent.recv()))


class _Worker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._start()

    def measure(self, case: Case) -> Result:
        self._pipe.send(case)
        try:
            result: Result = self._pipe.recv() if self._pipe.poll(_SECONDS) else Result("time-out")
        except EOFError:
            result = Result("crash")
        if result.outcome in ("time-out", "crash"):
            print(f"{self._name}: {result.outcome} on {case.name}", flush=True)
            self._process.kill()
            self._start()
        return result

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(self._name, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.send(_PRIMER)  # Loads code and builds the token trie, as a server does when it starts.
        self._pipe.recv()


def _figures(results: list[Result]) -> list[float]:
    cold, warm = (np.concatenate([getattr(result, run) for result in results]) * 1e6 for run in ("cold", "warm"))
    first = np.array([result.first_mask for result in results]) * 1e3
    return [cold.mean(), float(np.percentile(cold, 99)), warm.mean(), *np.percentile(first, [50, 99])]


def main(
    corpus: Annotated[Path, typer.Argument(exists=True, help="MaskBench, as .jsonl.xz.")],
    engine: Annotated[
        list[str] | None, typer.Option(help=f"Repeatable: {', '.join(ENGINES)}.", show_default="all")
    ] = None,
    every: Annotated[int, typer.Option(min=1, help="Take one schema in so many.")] = 1,
) -> None:
    workers = {name: _Worker(name) for name in engine or ENGINES}
    turns = [[worker.measure(case) for worker in workers.values()] for case in cases(corpus, every)]
    count, results = len(turns), dict(zip(workers, zip(*turns, strict=True), strict=True))
    outcomes = Table(f"of {count} schemas", "share", *OUTCOMES, box=None)
    headings = ("schemas", "cold mean µs", "cold p99 µs", "warm mean µs", "first mask p50 ms", "first mask p99 ms")
    times = Table(f"where it and {next(iter(results))} pass", *headings, box=None)
    for name, own in results.items():
        counts = Counter(result.outcome for result in own)
        outcomes.add_row(name, f"{counts['pass'] / count:.1%}", *(str(counts[outcome]) for outcome in OUTCOMES))
        pairs = [
            pair
            for pair in zip(own, next(iter(results.values())), strict=True)
            if pair[0].outcome == pair[1].outcome == "pass"
        ]
        ours, theirs = (_figures(list(side)) for side in zip(*pairs, strict=True))
        times.add_row(name, str(len(pairs)), *(f"{a:.1f} ({a / b:.2f}x)" for a, b in zip(ours, theirs, strict=True)))
    Console(width=160).print(outcomes, "", times)


if __name__ == "__main__":
    typer.run(main)
