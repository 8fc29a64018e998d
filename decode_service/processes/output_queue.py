"""Queues the engine's outputs for one API request. While they are not read, its choices are paused."""

import asyncio
from collections.abc import Callable, Sequence

from decode_service.engine.messages import EngineRequest, OutputToken, Pause, RequestOutput
from decode_service.processes.errors import GenerationError

_BACKLOG = 8_192  # Tokens and alternatives. Each takes about 100 bytes.
_BATCH = 256  # So many wake a reader for whom nothing is urgent.
_TURNS = 8  # After which a reader with a backlog lets other requests run.


class OutputQueue:
    """A queue with back-pressure, which joins the outputs that wait for one choice. Choices take turns.

    `on_load` hears how many choices the engine is working on, when that changes, and `on_output` sees each output as
    it arrives. Unless the request `is_urgent`, its reader sleeps until a choice ends or a batch has gathered.
    """

    def __init__(
        self,
        requests: Sequence[EngineRequest],
        send: Callable[[Pause], None],
        on_load: Callable[[int], None],
        on_output: Callable[[RequestOutput], None] | None = None,
        *,
        is_urgent: bool = True,
    ) -> None:
        self.is_paused = False
        self._owner, self._unfinished, self._backlog = requests[0].owner, len(requests), 0
        self._send, self._on_load, self._on_output = send, on_load, on_output
        self._batch, self._turns = 0 if is_urgent else _BATCH, 0
        self._has_alternatives = any(request.sampling.top_logprobs for request in requests)
        self._waiting: dict[int, tuple[RequestOutput, list[OutputToken]]] = {}  # The last output, and all the tokens.
        self._failure: GenerationError | None = None
        self._reader: asyncio.Future[None] | None = None

    def put(self, output: RequestOutput) -> None:
        if self._on_output:
            self._on_output(output)
        earlier = self._waiting.get(output.id)
        self._waiting[output.id] = output, earlier[1] + output.tokens if earlier else output.tokens
        self._backlog += self._weight(output.tokens)
        if self._backlog > _BACKLOG:
            self.pause(True)
        if self._backlog >= self._batch or output.finish:
            self._wake()

    def fail(self, error: GenerationError) -> None:
        """Have `get` raise the first such error, once all output has been read."""
        self._failure = self._failure or error
        self._wake()

    async def get(self) -> RequestOutput:
        """Wait for all that a choice has put out since its last turn."""
        self._turns += bool(self._waiting)
        if self._turns == _TURNS:
            self._turns = 0
            await asyncio.sleep(0)
        while not self._waiting:
            if self._failure:
                raise self._failure
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        last, tokens = self._waiting.pop(next(iter(self._waiting)))
        self._backlog -= self._weight(tokens)
        if not self._backlog:
            self.pause(False)
        return last if tokens is last.tokens else last._replace(tokens=tokens)

    def end_choice(self) -> None:
        self._unfinished -= 1
        self._report()

    def pause(self, is_paused: bool) -> None:
        if is_paused != self.is_paused:
            self.is_paused = is_paused
            self._send(Pause(self._owner, is_paused))
            self._report()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _report(self) -> None:
        self._on_load(0 if self.is_paused else self._unfinished)

    def _weight(self, tokens: list[OutputToken]) -> int:
        return len(tokens) + (sum(len(token.alternatives) for token in tokens) if self._has_alternatives else 0)
