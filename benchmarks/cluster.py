"""Decoders, each with a compiler of its own on one database, and the traffic that fault and load runs send them."""

import asyncio
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import Program, answers, free_port, postgres

Json = dict[str, Any]


class Service(NamedTuple):
    program: Program
    url: str

    def wait(self) -> None:
        self.program.wait_for(lambda: answers(f"{self.url}/health"))


class Cluster(NamedTuple):
    compilers: list[Service]
    decoders: list[Service]
    database_url: str
    database: Program | None


@contextmanager
def cluster(model: Path, pairs: int, postgres_bin: Path | None, *decoder_flags: object) -> Iterator[Cluster]:
    """Start compilers and decoders on SQLite, or on PostgreSQL if given the folder of its programs."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guiderail-")))
        server, url = stack.enter_context(postgres(postgres_bin)) if postgres_bin else (None, f"sqlite:///{folder}/db")

        def start(pair: int, command: str, port_flag: str, *flags: object) -> Service:
            port, link = free_port(), ("--link", f"tcp://127.0.0.1:{links[pair]}", "--link-key", folder.name * 2)
            line = [sys.executable, "-m", "guiderail", command, port_flag, port, "--data-dir", folder / str(pair)]
            program = Program([*line, *link, *flags], folder / f"{command}-{pair}.log", {"OMP_NUM_THREADS": "1"})
            return Service(stack.enter_context(program), f"http://127.0.0.1:{port}")

        links, registry = [free_port() for _ in range(pairs)], ("--database-url", url, "--compile-workers", 1)
        compilers = [start(pair, "compiler", "--registry-port", *registry) for pair in range(pairs)]
        decoders = [start(pair, "decode", "--port", "--model", model, *decoder_flags) for pair in range(pairs)]
        for service in (*compilers, *decoders):
            service.wait()
        yield Cluster(compilers, decoders, url, server)


def schema_of(mark: int) -> Json:
    """Make a numbered schema with automata of its own. No reply fits two of these, and none fits by chance."""
    properties = {
        "mark": {"const": mark},
        "count": {"type": "integer", "minimum": mark, "maximum": mark + 500},
        "code": {"type": "string", "pattern": f"^[a-z]{{2,5}}-{mark}$"},
        "note": {"type": "string", "maxLength": 12},
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def completion(schema: Json | None, **fields: object) -> Json:
    return {
        "prompt": "A ticket:",
        "max_tokens": 100,
        **({"structured_outputs": {"json": schema}} if schema else {}),
        **fields,
    }


def registered(reference: str) -> Json:
    return {"$ref": f"registry:{reference}"}


async def send(http: aiohttp.ClientSession, method: str, url: str, body: object = None) -> tuple[int, Any]:
    """Send a request, and return the status and the reply. The status is 0 if the connection failed."""
    with suppress(aiohttp.ClientError):
        async with http.request(method, url, json=body) as response:
            return response.status, await response.json(content_type=None)
    return 0, None


async def metrics(http: aiohttp.ClientSession, decoder: Service) -> dict[str, float]:
    """Fetch a decoder's metrics by name. Of a metric with labels, only the last sample is kept."""
    async with http.get(f"{decoder.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {sample.name.removeprefix("guiderail_"): sample.value for one in families for sample in one.samples}


async def until_in_step(
    http: aiohttp.ClientSession, url: str, decoders: Sequence[Service], seconds: float = 120
) -> float:
    """Polls a registry's list of decoders, and returns how long that took."""
    start = time.monotonic()
    async with asyncio.timeout(seconds):
        while True:
            status, listed = await send(http, "GET", url)
            if status == 200 and sum(one["in_step"] and one.get("holds", True) for one in listed) == len(decoders):
                return time.monotonic() - start
            await asyncio.sleep(0.02)


def resident_bytes(service: Service) -> int:
    return sum(member.memory_info().rss for member in service.program.family())
