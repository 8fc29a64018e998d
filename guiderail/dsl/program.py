"""`@function`, and the ways to run one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial, update_wrapper
from typing import Any

from rich.console import Console
from rich.progress import track

from guiderail.dsl.endpoint import RuntimeEndpoint, default_backend
from guiderail.dsl.expressions import OPTIONS, checked_options
from guiderail.dsl.runner import Runner
from guiderail.dsl.state import State, run_program
from guiderail.http import Json

_THREADS = 96


class Program:
    """A function that `@function` has wrapped, to be run once or on a batch."""

    def __init__(self, body: Callable[..., Any]) -> None:
        update_wrapper(self, body)
        self._body, self._signature = body, inspect.signature(body)

    def run(self, *args: Any, backend: RuntimeEndpoint | None = None, stream: bool = False, **keywords: Any) -> State:
        """Run the program, and return its state. With `stream`, return at once.

        Options of `gen` that the function does not name as parameters are defaults for each `gen`.
        """
        own = {
            name: keywords.pop(name)
            for name in [*keywords]
            if name in self._signature.parameters or name not in OPTIONS
        }
        state, program = self._prepared(args, own, backend, checked_options(keywords), stream)
        if stream:
            run_program(state, program, in_background=True)
        else:
            state.ret_value = program()
            state.error()
        return state

    __call__ = run

    def run_batch(
        self,
        batch: Sequence[Mapping[str, Any] | tuple[Any, ...]],
        *,
        backend: RuntimeEndpoint | None = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        **defaults: Any,
    ) -> list[State]:
        """Run the program on each set of arguments, many at once, and return the states in order.

        One that fails raises only when it is read.
        """
        calls = (((), one) if isinstance(one, Mapping) else (one, {}) for one in batch)
        runs = [self._prepared(*call, backend, checked_options(defaults), stream=False) for call in calls]
        pool = ThreadPoolExecutor(_THREADS if num_threads == "auto" else int(num_threads))
        try:
            futures = [pool.submit(run_program, *run, in_background=False) for run in runs]
            name, console = self._body.__name__, Console(stderr=True)
            for future in track(as_completed(futures), name, len(runs), console=console, disable=not progress_bar):
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [state for state, _ in runs]

    def _prepared(
        self,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        backend: RuntimeEndpoint | None,
        defaults: Json,
        stream: bool,
    ) -> tuple[State, Callable[[], Any]]:
        state = State(Runner(backend or default_backend(), defaults, stream=stream))
        self._signature.bind(state, *args, **keywords)
        return state, partial(self._body, state, *args, **keywords)


def function(body: Callable[..., Any]) -> Program:
    """Make a program of a function whose first parameter is the state."""
    return Program(body)
