"""The program of each further API process. It serves the connections that the first hands to it.

It talks to the engine by itself, and calls the first process for what a decoder has only one of.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from decode_service.frontend.adapters import Adapters
from decode_service.grammars.store import SnapshotCache
from decode_service.metrics.tally import Tally
from decode_service.processes.engine_client import EngineClient
from decode_service.servers.application import Parts, application
from decode_service.servers.settings import ServerSetup
from guiderail_shared.http.serving import run_secondary
from guiderail_shared.runtime.channel import Channel
from guiderail_shared.runtime.child import join_parent
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.logs import start_logging
from guiderail_shared.runtime.remote import Remote
from guiderail_shared.runtime.tasks import BackgroundTasks


def main() -> None:
    to_first, to_engine, connections = join_parent()
    start_logging()
    with suppress(StartupError, EOFError):  # The first process says why the service ends.
        run_secondary(_running(to_first, to_engine), connections)


@asynccontextmanager
async def _running(to_first: socket.socket, to_engine: socket.socket) -> AsyncIterator[web.Application]:
    """Load the tokenizer, wait for the engine, and yield the application. Only then are the first's calls answered."""
    channel, tally, background = await Channel.open(to_first), Tally(), BackgroundTasks()
    setup: ServerSetup = await channel.receive()
    config, (tokenizer, vocabulary) = setup.config, setup.checkpoint.tokenizer()

    async def report_failure() -> None:
        await first.call("fail", await asyncio.shield(engine.failure))

    async with AsyncExitStack() as stack:
        engine = EngineClient([await Channel.open(to_engine)], index=setup.number, count=config.api_server_count)
        stack.push_async_callback(engine.stop)
        stack.push_async_callback(background.stop)
        capacity = (await engine.join()).capacity
        first = Remote(channel, {"take_tally": tally.take, "fail": engine.fail, "ping": lambda: None})
        snapshots = SnapshotCache(
            resolve=partial(first.call, "resolve"),
            load=partial(first.call, "load"),
            fingerprint=vocabulary.fingerprint,
            on_lookup=tally.count_snapshot_lookup,
            memory_bytes=config.snapshot_bytes,
            defaults=config.style,
        )
        use, *others = Adapters._fields
        adapters = Adapters(
            partial(first.enter, f"adapters.{use}"), *(partial(first.call, f"adapters.{one}") for one in others)
        )
        remote = partial(first.enter, "take_bytes"), partial(first.call, "render_metrics"), adapters
        app = application(
            setup, Parts(tokenizer, vocabulary, capacity.max_model_len, engine, snapshots, tally, *remote)
        )
        background.start(first.serve())
        background.start(report_failure())
        yield app


if __name__ == "__main__":
    main()
