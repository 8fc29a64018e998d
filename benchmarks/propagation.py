"""How soon a new version is usable on every decoder, with an empty registry and then with many versions stored."""

import asyncio
import json
import time
from collections.abc import Awaitable, Sequence
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import aiohttp
import typer

from benchmarks.cluster import (
    Cluster,
    Json,
    cluster,
    completion,
    metrics,
    registered,
    resident_bytes,
    schema_of,
    send,
    until_in_step,
)
from benchmarks.judge import Judge
from compiler_service.registry.change import Change, Content
from compiler_service.registry.store import Store
from guiderail_shared.grammar.source import Source

_PER_SUBJECT = 10
_CACHE_BYTES = 32 << 20


async def _timed(request: Awaitable[tuple[int, Any]]) -> tuple[float, Any]:
    start = time.monotonic()
    status, reply = await request
    if status != 200:
        raise RuntimeError(f"a request gave {status}: {reply}")
    return time.monotonic() - start, reply


def _milliseconds(seconds: Sequence[float]) -> Json:
    return {"median": round(1000 * median(seconds), 1), "most": round(1000 * max(seconds), 1)}


async def _use(http: aiohttp.ClientSession, url: str, reference: str, mark: int) -> float:
    seconds, reply = await _timed(send(http, "POST", f"{url}/v1/completions", completion(registered(reference))))
    if fault := Judge(schema_of(mark)).fault(reply["choices"][0]["text"]):
        raise RuntimeError(f"a reply under {reference} is invalid: {fault}")
    return seconds


async def _propagation(parts: Cluster, http: aiohttp.ClientSession, marks: range) -> Json:
    """Time new versions, from the registration's answer. A reply's time includes generating all of it."""
    registering, replied, held = [], [], []
    for mark in marks:
        subject = f"{parts.compilers[mark % len(parts.compilers)].url}/subjects/new"
        seconds, version = await _timed(send(http, "POST", f"{subject}/versions", {"schema": schema_of(mark)}))
        listing = until_in_step(http, f"{subject}/versions/{version['version']}/decoders", parts.decoders)
        replies = (_use(http, decoder.url, "new/latest", mark) for decoder in parts.decoders)
        times = await asyncio.gather(listing, *replies)
        registering.append(seconds)
        held.append(times[0])
        replied.append(max(times[1:]))
    figures = {
        "registering": registering,
        "until every decoder has replied": replied,
        "until all are listed as holding it": held,
    }
    return {f"{name}, ms": _milliseconds(times) for name, times in figures.items()}


def _fill(change: Change, marks: range) -> None:
    """Write versions straight into the database, so that snapshots are built on first use, as after an upgrade."""
    for mark in marks:
        change.add_version(f"s{mark // _PER_SUBJECT}", Content(Source.of_schema(schema_of(mark))), {}, ("NONE", []))


def _restart(parts: Cluster) -> Json:
    figures = {}
    for name, service in (("compiler", parts.compilers[0]), ("decoder", parts.decoders[0])):
        service.program.kill()
        start = time.monotonic()
        service.program.start()
        service.wait()
        figures[f"{name} start-up, s"] = round(time.monotonic() - start, 1)
    return figures


async def _look_ups(parts: Cluster, http: aiohttp.ClientSession, versions: int, used: int) -> Json:
    decoder, random = parts.decoders[0], Random(0)
    before, looking, cached = resident_bytes(decoder), [], 0.0
    for mark in random.sample(range(versions), used):
        subject, number = f"s{mark // _PER_SUBJECT}", mark % _PER_SUBJECT + 1
        url = f"{parts.compilers[0].url}/subjects/{subject}/versions/{number}"
        looking.append((await _timed(send(http, "GET", url)))[0])
        await _use(http, decoder.url, f"{subject}/{number}", mark)
        cached = max(cached, (await metrics(http, decoder))["grammar_cache_bytes"])
    listing = [(await _timed(send(http, "GET", f"{parts.compilers[0].url}/subjects")))[0] for _ in range(10)]
    memory = {
        "before": before,
        "after": resident_bytes(decoder),
        "grammar cache at most": cached,
        "limit": _CACHE_BYTES,
    }
    return {
        "getting a version, ms": _milliseconds(looking),
        "listing subjects, ms": _milliseconds(listing),
        f"decoder's MiB over {used} versions": {name: round(size / 2**20) for name, size in memory.items()},
    }


async def _after_restart(parts: Cluster, http: aiohttp.ClientSession, marks: range) -> Json:
    figures = await asyncio.to_thread(_restart, parts)
    await _propagation(parts, http, marks[:1])  # An engine's first request loads its kernels.
    return figures | await _propagation(parts, http, marks[1:])


def _show(title: str, figures: Json) -> None:
    print(json.dumps({title: figures}, indent=2), flush=True)


async def run(parts: Cluster, registrations: int, versions: int, used: int) -> None:
    async with aiohttp.ClientSession() as http:
        marks = range(versions, versions + 2 * (registrations + 1))
        _show("empty", await _after_restart(parts, http, marks[::2]))
        for compiler in parts.compilers:
            compiler.program.kill()
        store = Store(parts.database_url)
        for first in range(0, versions, _PER_SUBJECT):
            await store.change(_fill, range(first, min(first + _PER_SUBJECT, versions)))
        store.close()
        _show("stored", {"versions": versions})
        for compiler in parts.compilers:
            compiler.program.start()
        pushing = await until_in_step(http, f"{parts.compilers[0].url}/decoders", parts.decoders, 3600)
        _show("building and pushing each latest", {"seconds": round(pushing)})
        _show("full", await _after_restart(parts, http, marks[1::2]))
        _show("look-ups", await _look_ups(parts, http, versions, min(used, versions)))


def main(
    model: Path,
    postgres_bin: Path | None = None,
    pairs: int = 2,
    registrations: int = 50,
    versions: int = 10_000,
    used: int = 1_000,
) -> None:
    # A small KV pool is full at once, so that what grows is the grammars' memory.
    limits = "--grammar-cache-bytes", _CACHE_BYTES, "--kv-cache-memory-bytes", 1 << 20
    with cluster(model, pairs, postgres_bin, *limits) as parts:
        asyncio.run(run(parts, registrations, versions, used))


if __name__ == "__main__":
    typer.run(main)
