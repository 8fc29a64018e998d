"""Loads a server over HTTP, for a fixed time. Several processes send the tickets, since one would be the limit."""

import asyncio
import json
import math
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import count
from random import Random
from typing import Any, NamedTuple

import aiohttp
import jsonschema

from benchmarks.reference import Traffic, Variant

CLIENTS = 4
MODEL = "stand-in"
_SETTLING = 0.3  # The share of a run's time that is added before it, and not counted.
_TIMEOUT = aiohttp.ClientTimeout(total=120)
_batches = count(1)  # Numbers them, so that no ticket or prompt is sent twice or was trained on.


class Load(NamedTuple):
    """Requests of one kind, of which `concurrency` are always under way."""

    name: str
    concurrency: int
    variant: Variant = Variant.SCHEMA
    fields: tuple[tuple[str, Any], ...] = ()  # Added to each body.


class Reply(NamedTuple):
    number: int
    text: str
    tokens: int
    sent: float
    received: float


class Figures(NamedTuple):
    """What came of a load between `start` and `end`. Every reply counts towards `invalid`, whenever it came."""

    start: float
    end: float
    requests: float  # These two are for a second.
    tokens: float
    p95: float
    invalid: int


def run_tickets(clients: Executor, url: str, load: Load, seconds: float) -> Figures:
    """Keep up a load for so long, and wait for its last replies."""
    start, first, processes = (
        time.time() + _SETTLING * seconds,
        next(_batches) * 100_000,
        min(CLIENTS, load.concurrency),
    )
    shares = [load._replace(concurrency=len(range(n, load.concurrency, processes))) for n in range(processes)]
    jobs = [clients.submit(_client, url, one, first + n, start + seconds) for n, one in enumerate(shares)]
    replies = [reply for job in jobs for reply in job.result()]
    counted = [reply for reply in replies if start <= reply.received <= start + seconds]
    waits = sorted(reply.received - reply.sent for reply in counted) or [math.nan]
    rates = len(counted) / seconds, sum(reply.tokens for reply in counted) / seconds
    invalid = sum(not _is_valid(reply.text, Traffic(load.variant).schema(reply.number)) for reply in replies)
    return Figures(start, start + seconds, *rates, waits[int(0.95 * (len(waits) - 1))], invalid)


def run_prompts(url: str, length: int, prompts: int, vocabulary_size: int) -> float:
    """Send random prompts all at once, each for one token, and return the prompt tokens read in a second."""
    random = Random(next(_batches))
    bodies = [
        {"model": MODEL, "prompt": random.choices(range(2, vocabulary_size), k=length), "max_tokens": 1}
        for _ in range(prompts)
    ]

    async def send() -> list[Any]:
        async with _session() as session:
            return await asyncio.gather(*(_post(session, f"{url}/v1/completions", body) for body in bodies))

    start = time.perf_counter()
    return float(sum(reply["usage"]["prompt_tokens"] for reply in asyncio.run(send())) / (time.perf_counter() - start))


def _client(url: str, load: Load, first: int, end: float) -> list[Reply]:
    traffic, replies = Traffic(load.variant), []

    async def keep_asking(session: aiohttp.ClientSession, numbers: Iterator[int]) -> None:
        while (sent := time.time()) < end:
            body = {"model": MODEL, **traffic.body(number := next(numbers)), **dict(load.fields)}
            reply = await _post(session, f"{url}/v1/chat/completions", body)
            text, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]
            replies.append(Reply(number, text, tokens, sent, time.time()))

    async def run() -> None:
        numbers = count(first, CLIENTS)
        async with _session() as session:
            await asyncio.gather(*(keep_asking(session, numbers) for _ in range(load.concurrency)))

    asyncio.run(run())
    return replies


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=_TIMEOUT)


async def _post(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Any:
    async with session.post(url, json=body) as response:
        if not response.ok:
            raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
        return await response.json()


def _is_valid(text: str, schema: dict[str, Any] | None) -> bool:
    try:
        return schema is None or jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False
