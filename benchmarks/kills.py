"""Kills a compiler, a compile worker, a decoder or PostgreSQL at random moments under load, and looks for harm.

Whatever is killed is started again, as a container would be. Nothing else is done to help it recover.
"""

import asyncio
import itertools
import json
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import typer

from benchmarks.cluster import Cluster, Json, cluster, completion, registered, schema_of, send, until_in_step
from benchmarks.judge import Judge

_SUBJECTS = 5
_MAY_FAIL = (0, 500, 503)  # While a part is down.


class _Run:
    def __init__(self, parts: Cluster, http: aiohttp.ClientSession, seed: int) -> None:
        self._parts, self._http = parts, http
        self._faults, self._traffic, self._marks = Random(seed), Random(seed), itertools.count(1)
        self._acknowledged: dict[str, int] = {}  # Each version's mark.
        self._replies: list[tuple[str, str]] = []  # The version that each says it was held to, and its text.
        self.counts = Counter[str]()
        self.problems: list[str] = []

    async def load(self, rounds: int, clients: int, pause: float, deadline: float) -> None:
        while not await self._register():
            await asyncio.sleep(0.1)
        victims = ["compiler", "worker", "decoder", *["postgresql"] * bool(self._parts.database)]
        order = list(itertools.islice(itertools.cycle(victims), rounds))
        self._faults.shuffle(order)
        async with asyncio.TaskGroup() as group:
            busy = [group.create_task(self._keep_registering(pause)) for _ in range(2)]
            busy += [group.create_task(self._keep_generating(pause)) for _ in range(clients)]
            for victim in itertools.takewhile(lambda _: time.monotonic() < deadline, order):
                await asyncio.sleep(self._faults.uniform(0.1, 1.5))
                await self._kill(victim)
                await self._recover()
            for task in busy:
                task.cancel()

    async def audit(self) -> None:
        stored: dict[str, Json] = {}
        for subject in (await self._registry("GET", "/subjects"))[1]:
            numbers = (await self._registry("GET", f"/subjects/{subject}/versions"))[1]
            if numbers != list(range(1, len(numbers) + 1)):
                self.problems.append(f"the versions of {subject} have a gap")
            for number in numbers:
                path = f"/subjects/{subject}/versions/{number}/schema"
                stored[f"{subject}/{number}"] = (await self._registry("GET", path))[1]
        lost = (name for name, mark in self._acknowledged.items() if stored.get(name) != schema_of(mark))
        self.problems += [f"{name} was acknowledged and lost" for name in lost]
        for name, text in self._replies:
            self._judge(stored.get(name, {"not": {}}), text)
        self.counts["versions acknowledged"] = len(self._acknowledged)

    async def _kill(self, victim: str) -> None:
        parts = self._parts
        service = self._faults.choice(parts.decoders if victim == "decoder" else parts.compilers)
        program = parts.database if victim == "postgresql" and parts.database else service.program
        if victim == "worker":
            while not (workers := program.running("compiler_service.workers.process")):
                await asyncio.sleep(0.05)
            workers[0].kill()
        else:
            # A service's helpers must end by themselves. PostgreSQL would not start beside its old backends.
            (program.kill if victim == "postgresql" else program.process.kill)()
            program.process.wait()
            await asyncio.sleep(self._faults.uniform(0.1, 1))
            program.start()
        self.counts[f"kills of {victim}"] += 1

    async def _recover(self) -> None:
        """Wait until every decoder holds a version that is registered now, and generates with it."""
        for service in (*self._parts.compilers, *self._parts.decoders):
            await asyncio.to_thread(service.wait)
        async with asyncio.timeout(120):
            while not (name := await self._register()):
                await asyncio.sleep(0.1)
            subject, number = name.split("/")
            url = f"{self._parts.compilers[0].url}/subjects/{subject}/versions/{number}/decoders"
            await until_in_step(self._http, url, self._parts.decoders)
            for decoder in self._parts.decoders:
                while not await self._generate(decoder.url, name):
                    await asyncio.sleep(0.1)

    async def _keep_registering(self, pause: float) -> None:
        while True:
            if name := await self._register():
                subject, number = name.split("/")
                await self._registry("PUT", f"/subjects/{subject}/labels/live", {"version": int(number)})
            await asyncio.sleep(self._traffic.uniform(0, 8 * pause))

    async def _keep_generating(self, pause: float) -> None:
        while True:
            name = self._traffic.choice(list(self._acknowledged)[-50:])
            choices = name, name, f"{name.split('/')[0]}/latest", None
            await self._generate(self._traffic.choice(self._parts.decoders).url, self._traffic.choice(choices))
            await asyncio.sleep(self._traffic.uniform(0, 2 * pause))

    async def _register(self) -> str | None:
        mark = next(self._marks)
        status, reply = await self._registry(
            "POST", f"/subjects/s{mark % _SUBJECTS}/versions", {"schema": schema_of(mark)}
        )
        if status != 200:
            return None
        name = f"{reply['subject']}/{reply['version']}"
        if self._acknowledged.setdefault(name, mark) != mark:
            self.problems.append(f"{name} was given out twice")
        return name

    async def _generate(self, url: str, reference: str | None) -> bool:
        schema = registered(reference) if reference else schema_of(next(self._marks))
        status, reply = await self._send("POST", f"{url}/v1/completions", completion(schema))
        self.counts["replies" if status == 200 else "requests that failed"] += 1
        if status == 200 and reference:
            text, grammar = reply["choices"][0]["text"], reply["choices"][0]["guiderail"]["grammar"]
            is_moving = reference.endswith("/latest")
            self._replies.append((f"{grammar['subject']}/{grammar['version']}" if is_moving else reference, text))
        elif status == 200:
            self._judge(schema, reply["choices"][0]["text"])
        return status == 200

    def _judge(self, schema: Json, text: str) -> None:
        if fault := Judge(schema).fault(text):
            self.problems.append(f"the reply {text!r} is invalid: {fault}")

    async def _registry(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        return await self._send(method, self._traffic.choice(self._parts.compilers).url + path, body)

    async def _send(self, method: str, url: str, body: object) -> tuple[int, Any]:
        try:
            status, reply = await send(self._http, method, url, body)
        except TimeoutError:
            status, reply = -1, "it hung"
        if status not in (200, *_MAY_FAIL):
            self.problems.append(f"{method} {url} gave {status}: {reply}")
        return status, reply


async def run(
    parts: Cluster, rounds: int, seed: int, clients: int = 4, pause: float = 0.2, seconds: float = 600
) -> Json:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(90)) as http:
        trial = _Run(parts, http, seed)
        await trial.load(rounds, clients, pause, time.monotonic() + seconds)
        await trial.audit()
    return {**dict(sorted(trial.counts.items())), "problems": trial.problems}


def main(
    model: Path,
    postgres_bin: Path | None = None,
    rounds: int = 100,
    pairs: int = 2,
    seed: int = 0,
    clients: int = 4,
    pause: float = 0.2,
    most_minutes: float = 60,
) -> None:
    with cluster(model, pairs, postgres_bin) as parts:
        result = asyncio.run(run(parts, rounds, seed, clients, pause, 60 * most_minutes))
    print(json.dumps(result, indent=2))
    raise typer.Exit(bool(result["problems"]))


if __name__ == "__main__":
    typer.run(main)
