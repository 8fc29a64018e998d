"""The program that each rank runs. Rank 0 holds the engine, and steps for as long as there is work."""

import gc
from typing import NoReturn

from decode_service.engine.engine import Engine
from decode_service.engine.messages import Abort, Pause, Ready
from decode_service.execution import startup
from decode_service.execution.setup import Setup
from shared.child import Parent
from shared.logs import start_logging
from shared.serving import StartupError


def main() -> None:
    parent = Parent()
    start_logging()
    setup: Setup = parent.inbox.get()
    try:
        loaded = startup.load(setup)
        if setup.rank:
            loaded.forward.follow()
        engine = startup.start_engine(setup, loaded)
    except StartupError as error:
        parent.send(error)
        return
    gc.freeze()  # Otherwise each full collection would stall a step to walk through torch and transformers.
    parent.send(Ready(loaded.capacity, startup.describe(loaded, setup.hardware.ranks)))
    _serve(engine, parent)


def _serve(engine: Engine, parent: Parent) -> NoReturn:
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
