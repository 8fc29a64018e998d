"""Bounds the queue, and shares it fairly among API keys and among the requests of a key.

While there is room, any request is admitted. An admitted request cannot be turned away later, so a full queue still
takes one that is within its fair share: the queue then runs over by a bounded amount, until those beyond their share
have drained. Processes that admit at the same instant may also each take the last room.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from decode_service.api.ledger import Ledger
from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import MAX_CHOICES


class QueueLimit:
    """Admits requests to a queue of `size` choices. An open request counts as at least one choice."""

    def __init__(self, size: int, ledger: Ledger) -> None:
        self.size, self._ledger = size, ledger

    @contextmanager
    def admit(self, caller: str, choices: int) -> Iterator[Callable[[int], None]]:
        """Admit a request or refuse it. Yield a callback that takes how many of its choices are still live."""
        if choices > (limit := min(MAX_CHOICES, self.size)):
            raise RequestError(f"a request may ask for at most {limit} choices in all", "n")
        ledger, row = self._ledger, self._ledger.row(caller)
        if not self._has_room_for(row, choices):
            raise RequestError(f"the queue of {self.size} choices is full", code="queue_full")
        ledger.choices.add(row, choices)
        ledger.requests.add(row, 1)

        def recount(live: int) -> None:
            nonlocal choices
            if change := max(live, 1) - choices:
                choices += change
                ledger.choices.add(row, change)

        try:
            yield recount
        finally:
            ledger.choices.add(row, -choices)
            ledger.requests.add(row, -1)

    def _has_room_for(self, row: int, choices: int) -> bool:
        """Tell whether a request fits in the queue, or else in the fair share of its key or of itself."""
        if self._ledger.choices.total() + choices <= self.size:
            return True
        requests, held = self._ledger.requests, self._ledger.choices[row] + choices
        fair_share = self.size / max(requests.rows_in_use() + (not requests[row]), 1)
        return held <= fair_share or (choices <= fair_share / (requests[row] + 1) and held <= 2 * fair_share)
