"""Runs the reference workload against OpenAI-compatible servers, one at a time, and compares each with the first."""

import asyncio
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import aiohttp
import jsonschema
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks import tickets
from benchmarks.memory import PeakMemory


class Variant(StrEnum):
    PLAIN = "plain"
    SCHEMA = "schema"
    NEW_SCHEMAS = "new-schemas"
    MIXED = "mixed"

    def schema(self, number: int) -> dict[str, Any] | None:
        if self is Variant.PLAIN or (self is Variant.MIXED and number % 2):
            return None
        return tickets.schema(number + 1 if self is Variant.NEW_SCHEMAS else 0)


class Reply(NamedTuple):
    number: int
    text: str
    seconds: float


class Round(NamedTuple):
    replies: list[Reply]
    seconds: float


async def run_round(url: str, variant: Variant, numbers: range, concurrency: int) -> Round:
    gate = asyncio.Semaphore(concurrency)
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True) as session:
        async with session.get(f"{url}/models") as response:
            model = (await response.json())["data"][0]["id"]

        async def ask(number: int) -> Reply:
            body = {
                "model": model,
                "messages": tickets.messages(tickets.ticket(number)),
                "temperature": 0,
                "max_tokens": 128,
            }
            if schema := variant.schema(number):
                body["response_format"] = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": schema}}
            async with gate:
                start = time.perf_counter()
                async with session.post(f"{url}/chat/completions", json=body) as response:
                    text = (await response.json())["choices"][0]["message"]["content"]
                return Reply(number, text, time.perf_counter() - start)

        start = time.perf_counter()
        replies = await asyncio.gather(*map(ask, numbers))
        return Round(replies, time.perf_counter() - start)


def summarize(rounds: Sequence[Round], variant: Variant, tokenizer: Any) -> dict[str, float]:
    """Throughput counts the tokens of the reply text, so that every server is counted alike."""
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
        schema = variant.schema(reply.number)
        invalid += schema is not None and not jsonschema.Draft202012Validator(schema).is_valid(value)
        known = tickets.ticket(reply.number).fields
        scores += [isinstance(value, dict) and value.get(name) == known[name] for name in known]
    latencies = sorted(reply.seconds for reply in replies)
    return {
        "rate": statistics.median(rates),
        "spread": (max(rates) - min(rates)) / statistics.median(rates),
        "p95": latencies[int(0.95 * (len(latencies) - 1))],
        "accuracy": statistics.mean(scores),
        "invalid": invalid,
    }


def main(
    servers: Annotated[list[str], typer.Argument(help="NAME=URL, such as peer=http://127.0.0.1:8080/v1.")],
    variant: Annotated[list[Variant] | None, typer.Option(help="Repeatable.", show_default="all")] = None,
    concurrency: Annotated[int, typer.Option(min=1)] = 32,
    requests: Annotated[int, typer.Option(min=1, help="In each round.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Servers take turns; the median counts.")] = 3,
    tokenizer: Annotated[str, typer.Option(help="Counts the reply tokens.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    pid: Annotated[int | None, typer.Option(help="Report the peak memory of this process and its children.")] = None,
) -> None:
    urls = {name: url.rstrip("/") for name, url in (_named(server) for server in servers)}
    counter = AutoTokenizer.from_pretrained(tokenizer)
    table = Table("variant", "server", "tok/s", "ratio", "spread", "P95 s", "accuracy", "invalid", box=None)
    # No ticket is sent to a server twice, in this run or the next, so that only the examples can come from its cache.
    first = int(time.time()) % 100_000 * 1_000
    with PeakMemory(pid) as memory:
        for kind in variant or list(Variant):
            results = defaultdict(list)
            for _ in range(1 + rounds):
                for name, url in urls.items():
                    results[name].append(asyncio.run(run_round(url, kind, range(first, first + requests), concurrency)))
                first += requests
            summaries = {name: summarize(done[1:], kind, counter) for name, done in results.items()}  # One round warms.
            for name, summary in summaries.items():
                ratio = summary["rate"] / summaries[next(iter(urls))]["rate"]
                cells = "{rate:.0f} {ratio:.2f} {spread:.0%} {p95:.2f} {accuracy:.3f} {invalid}".format(
                    **summary, ratio=ratio
                )
                table.add_row(kind, name, *cells.split())
    Console(width=120).print(table)
    if pid is not None:
        print(f"peak memory of process {pid} and its children: {memory.bytes / 1e9:.2f} GB")


def _named(server: str) -> tuple[str, str]:
    name, _, url = server.partition("=")
    return name, url or name


if __name__ == "__main__":
    typer.run(main)
