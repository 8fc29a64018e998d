"""Shares the room in the queue among keys, and among the requests of a key.

While there is room, anyone gets it. A place cannot be taken back, so a full queue still takes a request that is within
its fair share: the queue then runs over by a bounded amount, until those beyond their share have drained.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import MAX_CHOICES


class QueueLimit:
    """Counts in choices. An open request counts as at least one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._choices, self._requests = Counter[str](), Counter[str]()  # By caller.

    @contextmanager
    def enter(self, caller: str, choices: int) -> Iterator[Callable[[int], None]]:
        """Admit a request or refuse it. Yields a function that is to be told how many of its choices are still live."""
        if choices > (most := min(MAX_CHOICES, self._size)):
            raise RequestError(f"a request may ask for at most {most} choices in all", "n")
        if not self._admits(caller, choices):
            raise RequestError(f"the queue of {self._size} choices is full", code="queue_full")

        def recount(live: int) -> None:
            nonlocal choices
            self._choices[caller] += max(live, 1) - choices
            choices = max(live, 1)

        self._choices[caller] += choices
        self._requests[caller] += 1
        try:
            yield recount
        finally:
            self._choices[caller] -= choices
            self._requests -= Counter([caller])

    def _admits(self, caller: str, choices: int) -> bool:
        if self._choices.total() + choices <= self._size:
            return True
        share, held = self._size / len({*self._requests, caller}), self._choices[caller] + choices
        return held <= share or (choices <= share / (self._requests[caller] + 1) and held <= 2 * share)
