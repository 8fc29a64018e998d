"""Mixed traffic with disconnects and ever-new schemas, while the memory of both services is watched.

The caches are made small, so that they are full when the warm-up, the first quarter of the run, ends.
"""

import asyncio
import itertools
import json
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import mean

import aiohttp
import typer

from benchmarks.cluster import Cluster, Json, cluster, completion, metrics, registered, resident_bytes, schema_of, send
from benchmarks.judge import Judge

_KINDS = ("new version", "plain", "registered", "new inline", "relaxed", "hang-up", "hang-up in a stream")
_WINDOWS = 16  # Memory is averaged over each of these parts of the run.
_TOLERANCE = 0.05


class _Traffic:
    def __init__(self, parts: Cluster, http: aiohttp.ClientSession, seed: int) -> None:
        self._http, self._random, self._marks = http, Random(seed), itertools.count(1)
        self._registry, self._url = parts.compilers[0].url, f"{parts.decoders[0].url}/v1/completions"
        self._versions: list[tuple[str, int]] = []
        self.counts = Counter[str]()
        self.problems: list[str] = []

    async def client(self, until: float, pause: float) -> None:
        untried = list(_KINDS)  # However short the run, each is sent once.
        while untried or time.monotonic() < until:
            kind = untried.pop(0) if untried else self._random.choice(_KINDS)
            await (self._hang_up if kind.startswith("hang-up") else self._complete)(kind)
            self.counts[kind] += 1
            await asyncio.sleep(self._random.uniform(0, 2 * pause))

    async def _complete(self, kind: str) -> None:
        mark = next(self._marks)
        schema = None if kind == "plain" else schema_of(mark)
        if kind == "new version":
            _, reply = await send(
                self._http, "POST", f"{self._registry}/subjects/s{mark % 20}/versions", {"schema": schema}
            )
            self._versions.append((name := f"{reply['subject']}/{reply['version']}", mark))
            schema = registered(name)
        elif kind == "registered":
            name, mark = self._random.choice(self._versions)
            schema = registered(name)
        status, reply = await send(self._http, "POST", self._url, self._body(schema, kind == "relaxed"))
        if status != 200:
            self.problems.append(f"a request of kind '{kind}' gave {status}: {reply}")
        elif schema:
            expected = schema_of(mark)
            if kind == "relaxed":
                expected["properties"]["note"] = {"type": "string"}
            self.problems += filter(None, (Judge(expected).fault(choice["text"]) for choice in reply["choices"]))

    async def _hang_up(self, kind: str) -> None:
        schema = self._random.choice((None, schema_of(next(self._marks))))
        body = self._body(schema, False) | {"stream": kind.endswith("stream"), "max_tokens": 300}
        with suppress(TimeoutError):
            async with asyncio.timeout(self._random.uniform(0, 0.1)), self._http.post(self._url, json=body) as response:
                await response.read()

    def _body(self, schema: Json | None, is_relaxed: bool) -> Json:
        prompt = "Tickets so far: " + " ".join(
            str(self._random.randrange(9)) for _ in range(self._random.randrange(40))
        )
        fields = {"prompt": prompt, "n": self._random.choice((1, 1, 2)), "max_tokens": 90 if schema else 24}
        return completion(schema, **fields, **({"task_kind": "mixed"} if is_relaxed else {}))


async def run(parts: Cluster, seconds: float, clients: int, pause: float, seed: int) -> Json:
    services = {"compiler": parts.compilers[0], "decoder": parts.decoders[0]}
    memory: dict[str, list[float]] = {name: [] for name in services}
    async with aiohttp.ClientSession() as http:
        traffic, start = _Traffic(parts, http, seed), time.monotonic()
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(traffic.client(start + seconds, pause))
            for _ in range(_WINDOWS):
                samples = []
                for _ in range(10):
                    await asyncio.sleep(seconds / _WINDOWS / 10)
                    samples.append([resident_bytes(service) / 2**20 for service in services.values()])
                for series, window in zip(memory.values(), zip(*samples, strict=True), strict=True):
                    series.append(round(mean(window), 1))
        problems = traffic.problems + await _leaks(parts, http)
    settled = {name: series[_WINDOWS // 4 :] for name, series in memory.items()}
    spread = {name: round(max(series) / min(series) - 1, 4) for name, series in settled.items()}
    problems += [f"the {name}'s memory moved by {share:.1%}" for name, share in spread.items() if share > _TOLERANCE]
    return {"requests": dict(traffic.counts), "MiB": memory, "spread after warm-up": spread, "problems": problems}


async def _leaks(parts: Cluster, http: aiohttp.ClientSession) -> list[str]:
    """Look for leaked slots. The pool is as large as the context, so a prompt of that length needs every slot."""
    decoder = parts.decoders[0]
    context = (await send(http, "GET", f"{decoder.url}/v1/models"))[1]["data"][0]["max_model_len"]
    body = {"prompt": [7] * (context - 1), "max_tokens": 1}
    async with asyncio.timeout(120):
        status, _ = await send(http, "POST", f"{decoder.url}/v1/completions", body)
    gauges = await metrics(http, decoder)
    left = [name for name in ("kv_pool_usage_ratio", "requests_running", "requests_waiting") if gauges[name]]
    return [f"{name} is not 0 when idle" for name in left] + ["the longest prompt failed"] * (status != 200)


def main(model: Path, minutes: float = 20, clients: int = 4, pause: float = 0.1, seed: int = 0) -> None:
    with cluster(model, 1, None, "--grammar-cache-bytes", 16 << 20, "--kv-cache-memory-bytes", 2 << 20) as parts:
        result = asyncio.run(run(parts, 60 * minutes, clients, pause, seed))
    print(json.dumps(result))
    raise typer.Exit(bool(result["problems"]))


if __name__ == "__main__":
    typer.run(main)
