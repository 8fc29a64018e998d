"""Asks a server for replies to MaskBench's schemas at random temperatures and tight budgets, and judges each one."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Annotated, Any

import aiohttp
import typer

from benchmarks.judge import verdict
from benchmarks.maskbench import Case, cases
from benchmarks.walks import OPTIONS

_BUDGETS = (8, 16, 24, 40, 64, 100, 200)


async def _client(url: str, work: Iterator[Case], each: int, counts: Counter[str]) -> None:
    async with aiohttp.ClientSession() as session:
        for case in work:
            random = Random(case.name)
            constraint = {"json": case.schema, **random.choice(OPTIONS)}
            for _ in range(each):
                body: dict[str, Any] = {
                    "prompt": "JSON:",
                    "structured_outputs": constraint,
                    "seed": random.getrandbits(32),
                }
                body |= {"max_tokens": random.choice(_BUDGETS), "temperature": random.choice((0, 0.7, 1, 2))}
                async with session.post(f"{url}/completions", json=body) as response:
                    reply = await response.json()
                outcome, details = _judge(case, body, reply)
                counts[outcome] += 1
                counts["closed early"] += "choices" in reply and reply["choices"][0]["guiderail"]["closed_early"]
                if outcome in ("invalid", "failed"):
                    print(f"{outcome}: {case.name}: {details[:400]!a}", flush=True)


def _judge(case: Case, body: dict[str, Any], reply: dict[str, Any]) -> tuple[str, str]:
    if error := reply.get("error"):
        return error["code"] if error["code"] in ("budget_too_small", "invalid_grammar") else "failed", error["message"]
    if reply["usage"]["completion_tokens"] > body["max_tokens"]:
        return "invalid", "it is over its budget"
    return verdict(case.schema, reply["choices"][0]["text"])


def main(
    url: Annotated[str, typer.Argument(help="Such as http://127.0.0.1:8000/v1.")],
    corpus: Annotated[Path, typer.Argument(exists=True, help="MaskBench, as .jsonl.xz.")],
    every: Annotated[int, typer.Option(min=1, help="Take one schema in so many.")] = 3,
    each: Annotated[int, typer.Option(min=1, help="Requests for each schema.")] = 7,
    concurrency: Annotated[int, typer.Option(min=1)] = 8,
) -> None:
    work, counts = cases(corpus, every), Counter(invalid=0, failed=0)

    async def run() -> None:
        await asyncio.gather(*(_client(url, work, each, counts) for _ in range(concurrency)))

    asyncio.run(run())
    print(", ".join(f"{outcome} {count:,}" for outcome, count in counts.most_common()))
    raise typer.Exit(bool(counts["invalid"] or counts["failed"]))


if __name__ == "__main__":
    typer.run(main)
