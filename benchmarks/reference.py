"""Runs a workload against OpenAI-compatible servers, one at a time, and compares each with the first."""

import asyncio
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import aiohttp
import jsonschema
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks import documents, routing, tickets
from benchmarks.memory import PeakMemory
from benchmarks.workload import Workload, server_parts

WORKLOADS = {"tickets": tickets.WORKLOAD, "routing": routing.WORKLOAD, "documents": documents.WORKLOAD}
_COLUMNS = {
    "tok/s": "{rate:.0f}",
    "to first": "{ratio:.2f}",
    "to plain": "{to_plain:.2f}",
    "spread": "{spread:.0%}",
    "P95 s": "{p95:.2f}",
    "plain P95 s": "{plain_p95:.2f}",
    "accuracy": "{accuracy:.3f}",
    "invalid": "{invalid}",
}


class Variant(StrEnum):
    PLAIN = "plain"
    SCHEMA = "schema"
    NEW_SCHEMAS = "new-schemas"
    MIXED = "mixed"


class Traffic(NamedTuple):
    variant: Variant
    workload: Workload = tickets.WORKLOAD
    examples: int = 3

    def schema(self, number: int) -> dict[str, Any] | None:
        if self.variant is Variant.PLAIN or (self.variant is Variant.MIXED and number % 2):
            return None
        return self.workload.schema(number + 1 if self.variant is Variant.NEW_SCHEMAS else 0)

    def body(self, number: int) -> dict[str, Any]:
        body = {"messages": self.workload.case(number, self.examples).messages, "temperature": 0, "max_tokens": 128}
        if schema := self.schema(number):
            form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
            return {**body, **self.workload.extra_body, "response_format": form}
        return body


class Reply(NamedTuple):
    number: int
    text: str
    seconds: float


class Round(NamedTuple):
    replies: list[Reply]
    seconds: float


async def run_round(url: str, traffic: Traffic, numbers: range, concurrency: int, extra: str = "{}") -> Round:
    gate = asyncio.Semaphore(concurrency)
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True) as session:
        async with session.get(f"{url}/models") as response:
            model = (await response.json())["data"][0]["id"]

        async def ask(number: int) -> Reply:
            body = {"model": model, **traffic.body(number), **json.loads(extra)}
            async with gate:
                start = time.perf_counter()
                async with session.post(f"{url}/chat/completions", json=body) as response:
                    text = (await response.json())["choices"][0]["message"]["content"]
                return Reply(number, text, time.perf_counter() - start)

        start = time.perf_counter()
        replies = await asyncio.gather(*map(ask, numbers))
        return Round(replies, time.perf_counter() - start)


def summarize(rounds: Sequence[Round], traffic: Traffic, tokenizer: Any) -> dict[str, float]:
    """Work out a server's figures. Throughput counts the reply text's tokens, so that all are counted alike."""
    replies = [reply for done in rounds for reply in done.replies]
    rates = [
        sum(len(tokenizer.encode(reply.text, add_special_tokens=False)) for reply in done.replies) / done.seconds
        for done in rounds
    ]
    invalid, scores = 0, []
    for reply in replies:
        try:
            value = json.loads(reply.text)
        except ValueError:
            value = None
        schema = traffic.schema(reply.number)
        invalid += schema is not None and not jsonschema.Draft202012Validator(schema).is_valid(value)
        known = traffic.workload.case(reply.number, 0).fields
        scores += [isinstance(value, dict) and value.get(name) == known[name] for name in known]
    return {
        "rate": statistics.median(rates),
        "spread": (max(rates) - min(rates)) / statistics.median(rates),
        "p95": _p95([reply.seconds for reply in replies]),
        "plain_p95": _p95([reply.seconds for reply in replies if traffic.schema(reply.number) is None]),
        "accuracy": statistics.mean(scores),
        "invalid": invalid,
    }


def _p95(seconds: list[float]) -> float:
    return sorted(seconds)[int(0.95 * (len(seconds) - 1))] if seconds else math.nan


def main(
    servers: Annotated[list[str], typer.Argument(help="NAME=URL, then optionally a space and more fields as JSON.")],
    workload: Annotated[str, typer.Option(help=f"One of {', '.join(WORKLOADS)}.")] = "tickets",
    variant: Annotated[list[Variant] | None, typer.Option(help="Repeatable.", show_default="all")] = None,
    concurrency: Annotated[int, typer.Option(min=1)] = 32,
    requests: Annotated[int, typer.Option(min=1, help="In each round.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Variants and servers take turns; the median counts.")] = 3,
    warming: Annotated[int | None, typer.Option(min=0, help="Requests sent first.", show_default="a round")] = None,
    examples: Annotated[int, typer.Option(min=0, help="Worked examples in the shared prefix.")] = 3,
    tokenizer: Annotated[str, typer.Option(help="Counts the reply tokens.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    pid: Annotated[int | None, typer.Option(help="Report the peak memory of this process and its children.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write the figures as JSON, for benchmarks.chart.")] = None,
) -> None:
    targets = {name: (url, extra) for name, url, extra in map(server_parts, servers)}
    if len({url for url, _ in targets.values()}) < len(servers):
        raise typer.BadParameter("each needs its own name and URL, or one finds the other's prompts in the cache")
    traffics = {kind: Traffic(kind, WORKLOADS[workload], examples) for kind in variant or Variant}
    warm_up = Traffic(Variant.MIXED, WORKLOADS[workload], examples), requests if warming is None else warming
    # No case is sent to a server twice, in this run or the next, so that only the examples can come from its cache.
    first = int(time.time()) % 100_000 * 1_000
    done: dict[tuple[Variant, str], list[Round]] = defaultdict(list)
    with PeakMemory(pid) as memory:
        for turn, (traffic, count) in enumerate([warm_up, *[(one, requests) for one in traffics.values()] * rounds]):
            for name, (url, extra) in targets.items():
                result = asyncio.run(run_round(url, traffic, range(first, first + count), concurrency, extra))
                done[traffic.variant, name] += [result] if turn else []
            first += count
    counter = AutoTokenizer.from_pretrained(tokenizer)
    figures = {
        kind: {name: summarize(done[kind, name], one, counter) for name in targets} for kind, one in traffics.items()
    }
    _show(figures)
    if pid is not None:
        print(f"peak memory of process {pid} and its children: {memory.bytes / 1e9:.2f} GB")
    if save:
        save.write_text(json.dumps({"workload": workload, "concurrency": concurrency, "variants": figures}))


def _show(figures: dict[Variant, dict[str, dict[str, float]]]) -> None:
    table = Table("variant", "server", *_COLUMNS, box=None)
    for kind, by_server in figures.items():
        for name, own in by_server.items():
            plain = figures[Variant.PLAIN][name]["rate"] if Variant.PLAIN in figures else math.nan
            ratios = {"ratio": own["rate"] / next(iter(by_server.values()))["rate"], "to_plain": own["rate"] / plain}
            table.add_row(kind, name, *(cell.format(**own, **ratios).replace("nan", "") for cell in _COLUMNS.values()))
    Console(width=140).print(table)


if __name__ == "__main__":
    typer.run(main)
