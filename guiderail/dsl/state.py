"""The `s` of a program, and its forks."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Literal, Self

from guiderail.dsl.expressions import Expression, Gen, Role, Select, steps_of
from guiderail.dsl.runner import Runner, StepResult
from guiderail.dsl.transcript import messages_of, text_of
from guiderail.http import Json


class State:
    """A program's text and named values.

    Adding to it returns at once. Reading from it waits, and raises whatever kept the value from being made.
    """

    def __init__(self, runner: Runner) -> None:
        self.ret_value: Any = None
        self._runner = runner
        self._values: dict[str, Future[StepResult]] = {}
        self._role: str | None = None
        self._program_thread: threading.Thread | None = None  # While the program runs, and so may still add to it.

    def __iadd__(self, other: Expression | str) -> Self:
        for step in steps_of(other):
            if isinstance(step, Role):
                if step.name and self._role:
                    raise ValueError(f"a {step.name} message cannot begin inside a {self._role} message")
                self._role = step.name
            name = step.name if isinstance(step, Gen | Select) else None
            self._define(name, partial(self._runner.perform, step))
        return self

    def __getitem__(self, name: str) -> Any:
        return self._value(name).value

    def __setitem__(self, name: str, value: Any) -> None:
        self._define(name, lambda: StepResult(value))

    def __contains__(self, name: str) -> bool:
        self._wait_for(lambda: name in self._values)
        return name in self._values

    def get_meta_info(self, name: str) -> Json | None:
        """Return the server's details of a `gen`, or the scores of a `select`."""
        return self._value(name).meta_info

    def sync(self) -> None:
        """Wait for all of its work."""
        self._wait_for(lambda: False)
        self._runner.submit(lambda: None).result()

    def error(self) -> Exception | None:
        """Wait for all of its work, and return the exception that stopped it, if any."""
        with suppress(Exception):
            self.sync()
        return self._runner.error

    def text(self) -> str:
        """Return all of its text, with the messages in the server's template."""
        self.sync()
        return text_of(self._runner.transcript, self._runner.backend)

    def messages(self) -> list[Json]:
        self.sync()
        return messages_of(self._runner.transcript)

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """Yield the text of one value as it is generated, or all text without the template's marks."""

        def is_over() -> bool:
            is_made = var_name in self._values and self._values[var_name].done()
            return is_made or (self._runner.is_idle and not self._is_running_elsewhere)

        yield from (text for name, text in self._runner.follow(is_over) if var_name in (None, name))
        if var_name is None:
            self.sync()
        else:
            self._value(var_name)

    async def text_async_iter(self, var_name: str | None = None) -> AsyncIterator[str]:
        texts = self.text_iter(var_name)
        while text := await asyncio.to_thread(next, texts, ""):
            yield text

    def system(self) -> AbstractContextManager[None]:
        return self._message("system")

    def user(self) -> AbstractContextManager[None]:
        return self._message("user")

    def assistant(self) -> AbstractContextManager[None]:
        return self._message("assistant")

    def fork(self, size: int = 1) -> "Forks":
        """Make copies that run at the same time. The server computes the text that they share once."""
        return Forks(self, size)

    @contextmanager
    def _message(self, role: str) -> Iterator[None]:
        self.__iadd__(Expression((Role(role),)))
        yield
        self.__iadd__(Expression((Role(None),)))

    def _define(self, name: str | None, work: Callable[[], StepResult]) -> None:
        """Queue some work, and keep its future result under the name, if there is one."""
        with self._runner.changed:
            future = self._runner.submit(work)
            if name is not None:
                self._values[name] = future
                self._runner.changed.notify_all()

    def _value(self, name: str) -> StepResult:
        if name not in self:
            self.sync()  # The program may have failed before it got there.
        return self._values[name].result()

    @property
    def _is_running_elsewhere(self) -> bool:
        return self._program_thread not in (None, threading.current_thread())

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        """Wait until the condition holds or the program ends. The program itself never waits here."""
        with self._runner.changed:
            self._runner.changed.wait_for(lambda: condition() or not self._is_running_elsewhere)


class Forks(Sequence[State]):
    """The copies that `State.fork` makes. They can be added to together or one by one, and then joined."""

    def __init__(self, parent: State, size: int) -> None:
        runner = parent._runner
        self._parent, self._inherited = parent, dict(parent._values)
        self._shared = runner.submit(runner.transcript.copy)
        self._states = [self._branch(runner) for _ in range(size)]

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, index: Any) -> Any:
        return self._states[index]

    def __setitem__(self, index: int, state: State) -> None:
        """Store a fork, as `forks[0] += ...` does at its end."""
        self._states[index] = state

    def __iadd__(
        self, other: Expression | str | Sequence[Expression | str] | Callable[[int], Expression | str]
    ) -> Self:
        """Add to every fork: one expression for all, a list with one for each, or a function of the index."""
        each = [other] * len(self) if isinstance(other, Expression | str) else other
        for state, own in zip(self._states, map(each, range(len(self))) if callable(each) else each, strict=True):
            state += own
        return self

    def join(self, mode: Literal["gather_variable", "concate_and_append"] = "gather_variable") -> None:
        """Give the parent a list for each name that the forks made, or else add their texts to its own."""
        if mode not in ("gather_variable", "concate_and_append"):
            raise ValueError(f"there is no way to join called '{mode}'")
        ends = [state._runner.submit(state._runner.transcript.copy) for state in self._states]
        if mode == "concate_and_append":
            self._parent._define(None, partial(self._append, ends))
            return
        # A fork's error becomes the parent's own.
        self._parent._define(None, lambda: StepResult([end.result() for end in ends]))
        made: dict[str, list[Future[StepResult]]] = {}
        for state in self._states:
            for name, future in state._values.items():
                if future is not self._inherited.get(name):
                    made.setdefault(name, []).append(future)
        for name, futures in made.items():
            self._parent._define(name, partial(_gathered, futures))

    def _branch(self, parent: Runner) -> State:
        state = State(runner := Runner(parent.backend, parent.defaults, stream=parent.stream))
        state._values, state._role = dict(self._inherited), self._parent._role
        runner.submit(lambda: runner.transcript.extend(self._shared.result()))
        return state

    def _append(self, ends: list[Future[list[str | Role]]]) -> StepResult:
        for end in ends:
            for piece in end.result()[len(self._shared.result()) :]:
                self._parent._runner.perform(piece)
        return StepResult(None)


def run_program(state: State, program: Callable[[], Any], *, in_background: bool) -> None:
    """Run a program that adds to the state. What it raises is kept, for whoever reads a value that it did not make."""

    def run() -> None:
        try:
            state.ret_value = program()
        except Exception as error:
            state._define(None, partial(_raise, error))
        finally:
            with state._runner.changed:
                state._program_thread = None
                state._runner.changed.notify_all()

    if in_background:
        state._program_thread = thread = threading.Thread(target=run, daemon=True)
        thread.start()
    else:
        run()
        state.error()


def _gathered(futures: list[Future[StepResult]]) -> StepResult:
    return StepResult([future.result().value for future in futures])


def _raise(error: Exception) -> StepResult:
    raise error
