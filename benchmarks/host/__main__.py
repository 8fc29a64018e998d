"""Sends tickets over HTTP to the service on a stand-in device, and reports each process's CPU for a request."""

import asyncio
import json
import shlex
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import aiohttp
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks import tickets
from benchmarks.host.script import Script
from benchmarks.host.server import Server, Timing, save_checkpoint, serve
from benchmarks.reference import Traffic, Variant
from guiderail_shared import Vocabulary

_PARTS = ("api", "engine", "compiler", "all")
_OTHERS = {"stand-in": ".0f", "req/s": ".0f", "steps": ".3f", "rows": ".0f", "forced": ".1f", "drafted": ".1f"}


class Load(StrEnum):
    PLAIN = "plain"
    PLAIN_STREAMED = "plain-streamed"
    SCHEMA = "schema"
    SCHEMA_STREAMED = "schema-streamed"
    NEW_SCHEMAS = "new-schemas"

    def body(self, number: int) -> bytes:
        body = Traffic(Variant(self.removesuffix("-streamed"))).body(number)
        return json.dumps(body | {"stream": self.endswith("-streamed")}).encode()


class Shape(StrEnum):
    LARGE = "8B"
    SMALL = "1B"


_TIMINGS = {Shape.LARGE: Timing(4.8e-3, 20e-6), Shape.SMALL: Timing(1.4e-3, 4e-6)}  # About those of an H200.


class Round(NamedTuple):
    texts: list[str]
    figures: dict[str, float]


def right_reply(number: int) -> str:
    return json.dumps(tickets.ticket(number).fields)


def script_of(tokenizer: Any, numbers: range) -> Script:
    """Teach the stand-in the right reply to each ticket. The prompts are those that transformers makes."""
    chats = [tickets.case(number).messages for number in numbers]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    replies = tokenizer([*map(right_reply, numbers)], add_special_tokens=False).input_ids
    return Script.of(prompts, replies, Vocabulary.from_tokenizer(tokenizer).tokens, tokenizer.eos_token_id)


async def send_all(url: str, bodies: Sequence[bytes], concurrency: int) -> list[bytes]:
    """Send the bodies over so many connections. Replies are parsed later, to leave the cores to the service."""
    replies, pending = [b""] * len(bodies), enumerate(bodies)
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:

        async def send() -> None:
            for index, body in pending:
                headers = {"Content-Type": "application/json"}
                async with http.post(f"{url}/v1/chat/completions", data=body, headers=headers) as response:
                    replies[index] = await response.read()

        await asyncio.gather(*(send() for _ in range(concurrency)))
    return replies


def text_of(reply: bytes) -> str:
    """Return the text of a reply or of a stream. An error stands as itself."""
    if reply.startswith(b"data:"):
        events = [json.loads(line[5:]) for line in reply.splitlines() if line.startswith(b"data: {")]
        return "".join(one["choices"][0]["delta"]["content"] if "choices" in one else str(one) for one in events)
    return str(json.loads(reply)["choices"][0]["message"]["content"]) if b'"choices"' in reply else reply.decode()


def run_round(server: Server, bodies: Sequence[bytes], concurrency: int) -> Round:
    """Send one round, and work out its figures for a request. Times are in microseconds."""
    before, start = server.spent(), time.perf_counter()
    replies = asyncio.run(send_all(server.url, bodies, concurrency))
    seconds, after = time.perf_counter() - start, server.spent()
    each = defaultdict(float, {name: (after[name] - before[name]) / len(bodies) for name in after})
    each["all"] = each["api"] + each["engine"] + each["compiler"]
    figures = {name: 1e6 * each[name] for name in (*_PARTS, "stand-in")}
    figures |= {"req/s": len(bodies) / seconds, "steps": each["steps_total"], "rows": each["computed_tokens_total"]}
    return Round([*map(text_of, replies)], figures | {name: each[name] for name in ("forced", "drafted")})


def main(
    baseline: Annotated[Path | None, typer.Option(exists=True, help="Another checkout, to run in turns.")] = None,
    load: Annotated[list[Load] | None, typer.Option(help="Repeatable.", show_default="all")] = None,
    concurrency: Annotated[int, typer.Option(min=1)] = 256,
    requests: Annotated[int, typer.Option(min=1, help="In each round.")] = 1024,
    rounds: Annotated[int, typer.Option(min=1, help="Loads and checkouts take turns; the median counts.")] = 3,
    warming: Annotated[int, typer.Option(min=1, help="Requests of each load that are sent first.")] = 256,
    shape: Annotated[Shape, typer.Option(help="The model whose time the stand-in takes for a pass.")] = Shape.LARGE,
    flags: Annotated[str, typer.Option(help="More flags for this checkout's server.")] = "",
    tokenizer: Annotated[str, typer.Option(help="With a chat template.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    loads, checkouts = load or list(Load), {"this": (Path(__file__).parents[2], shlex.split(flags))}
    checkouts |= {"baseline": (baseline.resolve(), [])} if baseline else {}
    turns = [(one, warming) for one in loads] + [(one, requests) for one in loads] * rounds
    done: dict[tuple[Load, str], list[dict[str, float]]] = defaultdict(list)
    loaded, first, faults = AutoTokenizer.from_pretrained(tokenizer), 0, list[str]()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guiderail-host-")))
        save_checkpoint(folder / "model", loaded)
        script = script_of(loaded, range(sum(count for _, count in turns)))
        servers = {
            name: stack.enter_context(serve(path, folder / "model", script, _TIMINGS[shape], folder / name, more))
            for name, (path, more) in checkouts.items()
        }
        for name, server in servers.items():
            server.wait()
            ids = {part: [one.pid for one in members] for part, members in server.processes().items()}
            print(f"{name}: process ids {ids}", flush=True)  # For a profiler.
        for turn, (one, count) in enumerate(turns):
            numbers, first = range(first, first + count), first + count  # No ticket is sent twice.
            bodies, right = [*map(one.body, numbers)], [*map(right_reply, numbers)]
            for name, server in servers.items():
                texts, figures = run_round(server, bodies, concurrency)
                faults += (f"{name}, {one}: {text}" for text, own in zip(texts, right, strict=True) if text != own)
                done[one, name] += [figures] if turn >= len(loads) else []
    _show(done)
    if faults:
        raise SystemExit(f"{len(faults)} replies were wrong, such as this one of {faults[0]}")
    print(f"All {first} replies{' of each checkout' if baseline else ''} were the right ones, byte for byte.")


def _show(done: dict[tuple[Load, str], list[dict[str, float]]]) -> None:
    medians = {key: {name: statistics.median(one[name] for one in own) for name in own[0]} for key, own in done.items()}
    table = Table("load", "checkout", *_PARTS, *_OTHERS, box=None, title="For one request; CPU time in µs")
    for (load, name), own in medians.items():
        others = (format(own[column], form) for column, form in _OTHERS.items())
        table.add_row(load, name, *(f"{own[part]:.0f}" for part in _PARTS), *others)
        if name == "baseline":
            ours = medians[load, "this"]
            ratios = (f"{own[part] / ours[part]:.2f}" if min(own[part], ours[part]) > 50 else "" for part in _PARTS)
            table.add_row(load, "times less", *ratios)
    Console(width=140).print(table)


if __name__ == "__main__":
    typer.run(main)
