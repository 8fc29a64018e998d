"""The engine's end of its channel to one API process. The engine never waits for that process.

While the socket is full, the process's reports are joined in one that has only its own events. If the process takes
nothing for a while, its requests are paused too, so that they hold no places and that report stops growing.
"""

import time
from collections import Counter

from decode_service.engine.engine import Engine
from decode_service.engine.messages import Abort, Owner, Pause, StepOutput
from decode_service.processes.request_codec import RequestDecoder
from guiderail_shared.runtime.channel import PolledChannel

_PATIENCE_SECONDS = 2


class ApiConnection:
    """Serves API process `index` of `count`, whose requests' ids leave `index` when divided by `count`."""

    def __init__(self, engine: Engine, channel: PolledChannel, index: int, count: int) -> None:
        self.channel = channel
        self._engine, self._index, self._count = engine, index, count
        self._decoder = RequestDecoder()
        self._deferred: StepOutput | None = None
        self._last_taken_at = time.monotonic()
        self._paused, self._held = set[Owner](), set[Owner]()  # By the process, and here for its silence.

    def read(self) -> None:
        """Apply the messages that have arrived. Once the process has ended, end its requests and raise `EOFError`."""
        try:
            batches = self.channel.receive()
        except EOFError:
            self._engine.remove_share(self._index, self._count)
            raise
        for messages in batches:
            for message in messages:
                if isinstance(message, Abort):
                    self._engine.remove(message.id)
                elif isinstance(message, Pause):
                    (self._paused.add if message.is_paused else self._paused.discard)(message.owner)
                    self._engine.scheduler.pause(message.owner, message.is_paused)
                else:
                    self._engine.add(self._decoder.decode(message))

    def report(self, output: StepOutput) -> None:
        """Send the process its share of a step's output, now or when it has room."""
        output = output.share(self._index, self._count)
        if has_read := self.channel.has_unsent and self.channel.flush():  # During the step, however long that took.
            self.write()
        if not self.channel.has_unsent:
            self.channel.send(output)
            self._last_taken_at = time.monotonic()
            return
        self._defer(output)
        if not has_read and time.monotonic() - self._last_taken_at >= _PATIENCE_SECONDS:
            self._hold_requests()

    def write(self) -> None:
        """Send more, now that the socket has room, and resume the requests that were held."""
        self.channel.flush()
        self._last_taken_at = time.monotonic()
        if self._deferred and not self.channel.has_unsent:
            self.channel.send(self._deferred)
            self._deferred = None
        for owner in self._held - self._paused:
            self._engine.scheduler.pause(owner, False)
        self._held.clear()

    def _defer(self, output: StepOutput) -> None:
        events, counts = (
            (self._deferred.unpacked, Counter(self._deferred.counts)) if self._deferred else ([], Counter())
        )
        events += output.events
        counts.update(output.counts)
        self._deferred = output._replace(packed=[], unpacked=events, counts=dict(counts))

    def _hold_requests(self) -> None:
        scheduler = self._engine.scheduler
        for owner in {one.owner for one in scheduler.running if one.request.id % self._count == self._index}:
            self._held.add(owner)
            scheduler.pause(owner, True)
