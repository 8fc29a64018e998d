"""Runs grammar engines over MaskBench, one after another, and compares each with the first.

A schema passes if it compiles, each valid instance is allowed through end-of-text, and each invalid one is stopped. Its
instances run twice: cold, just after compiling, and then warm. Each engine has a process of its own, which is replaced
if it crashes or overruns.
"""

import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from itertools import islice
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
_START_SECONDS = 300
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


def _work(name: str, corpus: Path, every: int, skip: int, parent: Connection) -> None:
    tokenizer = Llama3()
    engine = ENGINES[name](tokenizer)
    measure(engine, tokenizer, _PRIMER)  # Loads code and builds the token trie, as a server does when it starts.
    parent.send(None)
    for case in islice(cases(corpus, every), skip, None):
        parent.send(measure(engine, tokenizer, case))


def run(name: str, corpus: Path, every: int, count: int) -> list[Result]:
    results: list[Result] = []
    context = multiprocessing.get_context("spawn")
    while len(results) < count:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(name, corpus, every, len(results), theirs), daemon=True)
        process.start()
        theirs.close()
        if not ours.poll(_START_SECONDS) or ours.recv():
            raise RuntimeError(f"{name} did not start")
        try:
            while len(results) < count and ours.poll(_SECONDS):
                results.append(ours.recv())
            results += [Result("time-out")] * (len(results) < count)
        except EOFError:
            results.append(Result("crash"))
        process.kill()
    return results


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
    count = sum(1 for _ in cases(corpus, every))
    results = {name: run(name, corpus, every, count) for name in engine or ENGINES}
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
