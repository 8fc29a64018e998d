"""The program that each rank runs. Rank 0 holds the engine, and steps for as long as there is work."""

import gc
from typing import NoReturn

from decode_service.engine.engine import Engine
from decode_service.engine.messages import Abort, EngineReady, Pause
from decode_service.startup import loading
from decode_service.startup.setup import RankSetup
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
    parent.send(EngineReady(loaded.capacity, loading.describe(loaded, setup.hardware.tensor_parallel_size)))
    _serve(engine, parent)


def _serve(engine: Engine, parent: ParentProcess) -> NoReturn:
    while True:
        messages = [parent.inbox.get()] if engine.is_idle else []
        messages += (parent.inbox.get() for _ in range(parent.inbox.qsize()))
        for message in messages:
            if isinstance(message, Abort):
                engine.remove(message.id)
            elif isinstance(message, Pause):
                engine.scheduler.pause(message.owner, message.is_paused)
            else:
                for request in message:
                    engine.add(request)
        parent.send(engine.step())


if __name__ == "__main__":
    main()
