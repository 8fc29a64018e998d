"""The program that each rank runs. Rank 0 holds the engine, and steps for as long as there is work."""

import gc
import selectors
from collections.abc import Sequence

from decode_service.engine.engine import Engine
from decode_service.engine.messages import EngineReady
from decode_service.processes.api_connection import ApiConnection
from decode_service.startup import loading
from decode_service.startup.setup import RankSetup
from guiderail_shared.runtime.channel import PolledChannel
from guiderail_shared.runtime.child import ParentProcess
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.logs import start_logging

# Each new grammar leaves about a thousand objects in the caches, and no garbage. At Python's default of 10, full
# collections take a fifth of such a grammar's time.
_COLLECTIONS_PER_FULL = 100
# How long a step waits for a long message that is moving. Otherwise each step would pass only one socketful of it.
_REST_SECONDS = 0.002


def main() -> None:
    parent = ParentProcess()
    start_logging()
    setup: RankSetup = parent.inbox.get()
    try:
        loaded = loading.load(setup)
        if setup.rank:
            loaded.runner.follow()
        engine = loading.start_engine(setup, loaded)
    except StartupError as error:
        parent.send(error)
        return
    gc.freeze()  # Otherwise each full collection would stall a step to walk through torch and transformers.
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL)
    channels = [PolledChannel(one) for one in parent.sockets]
    adaptable = loaded.runner.lora.shapes if loaded.runner.lora else {}
    for channel in channels:
        channel.send(EngineReady(loaded.capacity, loading.describe(setup, loaded), adaptable))
    serve(engine, channels)


def serve(engine: Engine, channels: Sequence[PolledChannel]) -> None:
    """Step for the API processes behind these channels, until all have ended. Each hears only of its own requests."""
    selector = selectors.DefaultSelector()
    for index, channel in enumerate(channels):
        selector.register(channel, selectors.EVENT_READ, ApiConnection(engine, channel, index, len(channels)))
    while connections := _exchange(selector, None if engine.is_idle else 0):
        output = engine.step()
        for connection in connections:
            connection.report(output)


def _exchange(selector: selectors.BaseSelector, seconds: float | None) -> list[ApiConnection]:
    """Wait so long for any socket, then read and write while one is ready. Return the connections that are open."""
    while keys := list(selector.get_map().values()):
        for key in keys:
            if (events := selectors.EVENT_READ | selectors.EVENT_WRITE * key.data.channel.has_unsent) != key.events:
                selector.modify(key.fileobj, events, key.data)
        if not (ready := selector.select(seconds)):
            break
        for key, events in ready:
            try:
                if events & selectors.EVENT_WRITE:
                    key.data.write()
                if events & selectors.EVENT_READ:
                    key.data.read()
            except EOFError:
                selector.unregister(key.fileobj)
        seconds = _REST_SECONDS if any(key.data.channel.is_amid_message for key, _ in ready) else 0
    return [key.data for key in keys]


if __name__ == "__main__":
    main()
