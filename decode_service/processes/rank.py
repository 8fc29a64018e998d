"""The program that each rank runs. Rank 0 holds the engine, and steps for as long as there is work."""

import gc
import selectors
from collections.abc import Sequence
from typing import NoReturn

from decode_service.engine.engine import Engine
from decode_service.engine.messages import Abort, EngineReady, Pause
from decode_service.processes.request_codec import EncodedRequest, RequestDecoder
from decode_service.startup import loading
from decode_service.startup.setup import RankSetup
from guiderail_shared.runtime.channel import BlockingChannel
from guiderail_shared.runtime.child import ParentProcess
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.logs import start_logging

# Each new grammar leaves about a thousand objects in the caches, and no garbage. At Python's default of 10, full
# collections take a fifth of such a grammar's time.
_COLLECTIONS_PER_FULL = 100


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
    channels = parent, *parent.others
    for channel in channels:
        channel.send(EngineReady(loaded.capacity, loading.describe(loaded, setup.hardware.tensor_parallel_size)))
    _serve(engine, channels)


def _serve(engine: Engine, channels: Sequence[BlockingChannel]) -> NoReturn:
    """Step, for the API processes behind these channels. Each hears of the requests whose ids are its own."""
    selector = selectors.DefaultSelector()
    for index, channel in enumerate(channels):
        selector.register(channel.inbox, selectors.EVENT_READ, (index, channel.inbox, RequestDecoder()))
    while True:
        seconds = None if engine.is_idle else 0
        while ready := selector.select(seconds):
            seconds = 0
            for key, _ in ready:
                index, inbox, decoder = key.data
                try:
                    messages = inbox.get()
                except EOFError:
                    selector.unregister(inbox)
                    engine.remove_share(index, len(channels))
                else:
                    _apply(engine, messages, decoder)
        output = engine.step()
        for index, channel in enumerate(channels):
            channel.send(output.share(index, len(channels)))


def _apply(engine: Engine, messages: list[Abort | Pause | EncodedRequest], decoder: RequestDecoder) -> None:
    for message in messages:
        if isinstance(message, Abort):
            engine.remove(message.id)
        elif isinstance(message, Pause):
            engine.scheduler.pause(message.owner, message.is_paused)
        else:
            engine.add(decoder.decode(message))


if __name__ == "__main__":
    main()
