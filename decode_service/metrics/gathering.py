"""Gathers the tallies of all API processes in the decoder's metrics."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from prometheus_client import generate_latest

from decode_service.metrics.prometheus import Metrics
from decode_service.metrics.tally import Tally
from guiderail_shared.runtime.tasks import BackgroundTasks

TallySource = Callable[[], Awaitable[Tally]]  # Takes another process's tally. Raises `EOFError` once that has ended.

_EVERY_SECONDS = 1  # The figures of the last five minutes are dated this finely.
_PATIENCE_SECONDS = 1  # After which a report goes on without a process that is busy. Its counts are in the next.


class Gatherer:
    """Takes each process's tally before a report, and every second. `own` is this process's."""

    def __init__(self, metrics: Metrics, own: Tally) -> None:
        self._metrics, self._own = metrics, own
        self._sources: list[TallySource] = []
        self._background = BackgroundTasks()

    def start(self, others: Sequence[TallySource]) -> None:
        self._sources = [self._take_own, *others]
        for source in self._sources:
            self._background.start(self._keep_gathering(source))

    async def stop(self) -> None:
        await self._background.stop()

    async def render(self) -> bytes:
        """Return the metrics up to this moment, in Prometheus's text format."""
        gathering = [self._background.start(self._gather(source)) for source in self._sources]
        await asyncio.wait(gathering, timeout=_PATIENCE_SECONDS)
        return generate_latest(self._metrics.registry)

    async def _take_own(self) -> Tally:
        return self._own.take()

    async def _gather(self, source: TallySource) -> None:
        with suppress(EOFError):
            self._metrics.count_requests(await source())

    async def _keep_gathering(self, source: TallySource) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            await self._gather(source)
