"""A semaphore that is fair among API keys."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import NamedTuple

# Stands for the API key that the current task works for. It is empty on a server without keys.
CURRENT_CALLER: ContextVar[str] = ContextVar("caller", default="")


class _Claim(NamedTuple):
    amount: int
    granted: asyncio.Future[None]


class FairSemaphore:
    """Lends out `capacity`, next to the key that holds the least, and within a key in order of arrival.

    What is lent cannot be taken back, so a key that holds anything leaves `reserve` to the others.
    """

    def __init__(self, capacity: int, reserve: int = 0) -> None:
        self._capacity, self._reserve = capacity, reserve
        self._held = Counter[str]()
        self._claims: dict[str, deque[_Claim]] = {}  # The key that has waited longest is first.

    @asynccontextmanager
    async def take(self, amount: int = 1) -> AsyncIterator[None]:
        """Wait for the current caller's turn, and hold `amount` until the block is left."""
        caller, claim = CURRENT_CALLER.get(), _Claim(amount, asyncio.get_running_loop().create_future())
        self._claims.setdefault(caller, deque()).append(claim)
        self._grant()
        try:
            await asyncio.shield(claim.granted)
            yield
        finally:
            if claim.granted.done():
                self._held[caller] -= amount
            else:
                self._drop(caller, claim)
            self._grant()

    def _grant(self) -> None:
        while callers := list(filter(self._is_within_share, self._claims)):
            caller = min(callers, key=self._held.__getitem__)
            claim = self._claims[caller][0]
            if self._held.total() + claim.amount > self._capacity:
                return
            self._claims[caller] = self._claims.pop(caller)
            self._drop(caller, claim)
            self._held[caller] += claim.amount
            claim.granted.set_result(None)

    def _is_within_share(self, caller: str) -> bool:
        held, wanted = self._held[caller], self._claims[caller][0].amount
        return not caller or not held or held + wanted <= self._capacity - self._reserve

    def _drop(self, caller: str, claim: _Claim) -> None:
        self._claims[caller].remove(claim)
        if not self._claims[caller]:
            del self._claims[caller]
