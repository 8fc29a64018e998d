"""Bounds the queue, and shares it fairly among API keys and among the requests of a key.

While there is room, any request is admitted. An admitted request cannot be turned away later, so a full queue still
takes one that is within its fair share: the queue then runs over by a bounded amount, until those beyond their share
have drained.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import MAX_CHOICES


class QueueLimit:
    """Admits requests to a queue of `size` choices. An open request counts as at least one choice."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._choices, self._requests = Counter[str](), Counter[str]()  # By caller.

    @contextmanager
    def admit(self, caller: str, choices: int) -> Iterator[Callable[[int], None]]:
        """Admit a request or refuse it. Yield a callback that takes how many of its choices are still live."""
        if choices > (limit := min(MAX_CHOICES, self._size)):
            raise RequestError(f"a request may ask for at most {limit} choices in all", "n")
        if not self._has_room_for(caller, choices):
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

    def _has_room_for(self, caller: str, choices: int) -> bool:
        """Tell whether a request fits in the queue, or else in the fair share of its key or of itself."""
        if self._choices.total() + choices <= self._size:
            return True
        fair_share, held = self._size / len({*self._requests, caller}), self._choices[caller] + choices
        return held <= fair_share or (choices <= fair_share / (self._requests[caller] + 1) and held <= 2 * fair_share)
