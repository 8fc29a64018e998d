"""Carries out one state's steps in order, in the background. After a failure, every later step fails with it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from guiderail.dsl.endpoint import RuntimeEndpoint
from guiderail.dsl.expressions import Gen, Role, Select, Step
from guiderail.dsl.transcript import text_of
from guiderail.http import Json

T = TypeVar("T")


class StepResult(NamedTuple):
    """The value that a step made, and the server's details of it."""

    value: Any
    meta_info: Json | None = None


class Runner:
    """A queue of work for one state, with a thread only while it has work.

    `changed` is notified whenever there is more to read.
    """

    def __init__(self, backend: RuntimeEndpoint, defaults: Json, *, stream: bool) -> None:
        self.backend, self.defaults, self.stream = backend, defaults, stream
        self.transcript: list[str | Role] = []
        self.pieces: list[tuple[str | None, str]] = []  # Each piece of text, with the name that it goes to.
        self.changed = threading.Condition()
        self.error: Exception | None = None
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._queue

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self.changed:
            self._queue.append((work, future))
            if len(self._queue) == 1:
                threading.Thread(target=self._drain, daemon=True).start()
        return future

    def perform(self, step: Step) -> StepResult:
        """Carry out one step, and add its text to the transcript."""
        match step:
            case Role():
                self.transcript.append(step)
                return StepResult(None)
            case Select(name, choices, (rank, also_alone)):
                scores = self.backend.score(text_of(self.transcript, self.backend), choices, also_alone=also_alone)
                best = max(zip(choices, rank(scores), strict=True), key=lambda pair: pair[1])[0]
                self._add_text(name, best)
                return StepResult(best, scores)
            case Gen(name, options):
                prompt, done = text_of(self.transcript, self.backend), StepResult("")
                for reply in self.backend.generate(prompt, self.defaults | options, stream=self.stream):
                    self._add_text(name, reply["text"][len(done.value) :])
                    done = StepResult(reply["text"], reply["meta_info"])
                return done
        self._add_text(None, step)
        return StepResult(step)

    def follow(self, is_over: Callable[[], bool]) -> Iterator[tuple[str | None, str]]:
        """Yield each piece of text from the start, with its name, and wait for more until `is_over`."""
        count = 0
        while True:
            with self.changed:
                while len(self.pieces) == count and not is_over():
                    self.changed.wait()
                new = self.pieces[count:]
            if not new:
                return
            count += len(new)
            yield from new

    def _add_text(self, name: str | None, text: str) -> None:
        if text:
            with self.changed:
                self.transcript.append(text)
                self.pieces.append((name, text))
                self.changed.notify_all()

    def _drain(self) -> None:
        while True:
            work, future = self._queue[0]
            try:
                if self.error:
                    raise self.error
                future.set_result(work())
            except Exception as error:
                self.error = error
                future.set_exception(error)
            with self.changed:
                self._queue.popleft()
                self.changed.notify_all()
                if not self._queue:
                    return
