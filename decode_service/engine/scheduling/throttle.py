"""Keeps slow grammars from holding up other requests. Their sequences take turns, within a fifth of the time."""

import gc
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache

_SLOW_SECONDS = 0.02  # For one sequence's part in one step, the forward pass aside.
_REST = 4  # Times as long as the slow work took.


class _Collections(threading.local):
    """Adds up the processor time of Python's garbage collector."""

    seconds = 0.0

    def note(self, phase: str, _details: object) -> None:
        self.seconds += time.thread_time() if phase == "stop" else -time.thread_time()


@cache
def own_time() -> Callable[[], float]:
    """Make a clock of the thread's processor time, less that of the garbage collector, which is no request's fault."""
    collections = _Collections()
    gc.callbacks.append(collections.note)
    return lambda: time.thread_time() - collections.seconds


class GrammarThrottle:
    """Times each request's work on the host, by its id, and has the slow ones sit steps out."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._slow: dict[int, None] = {}  # Next in turn first.
        self._spent = defaultdict[int, float](float)  # In this step.
        self._next_turn = 0.0

    def begin_step(self, list_active: Callable[[], Collection[int]]) -> Collection[int]:
        """Return the requests that sit this step out. None does unless that lets another go faster."""
        for request, spent in self._spent.items():
            if spent > _SLOW_SECONDS:
                self.defer(request, spent)
        self._spent.clear()
        active = list_active() if self._slow else ()
        self._slow = dict.fromkeys(request for request in self._slow if request in active)
        if len(self._slow) == len(active):
            self._slow, self._next_turn = {}, 0.0
        elif self._slow and self._clock() >= self._next_turn:
            del self._slow[next(iter(self._slow))]
        return frozenset(self._slow)

    @contextmanager
    def timing(self, request: int) -> Iterator[None]:
        """Time a block of a request's work."""
        start = self._clock()
        yield
        self._spent[request] += self._clock() - start

    def defer(self, request: int, spent: float = 0) -> None:
        """Have a request wait for its turn, in proportion to the seconds that it has `spent`."""
        self._slow[request] = None
        self._next_turn = max(self._next_turn, self._clock()) + _REST * spent
