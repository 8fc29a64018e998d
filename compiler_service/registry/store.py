"""Runs the registry's SQL in threads, so that a slow database holds up only those who need it."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, delete, or_
from sqlalchemy.exc import IntegrityError

from compiler_service.registry.change import Change, put_snapshot
from compiler_service.registry.database import open_database
from compiler_service.registry.queries import Queries
from compiler_service.registry.tables import snapshots
from guiderail_shared.grammar.source import EDITION

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Store:
    """The registry's database, for asyncio. Opening it drops the snapshots of other editions of the compiler."""

    def __init__(self, url: str | URL) -> None:
        self.listeners: list[Callable[[int], Awaitable[None]]] = []  # Given the number of each change made here.
        self._engine = open_database(url)
        # Writers may wait long for a lock, and must not take the threads of readers. Changes take turns anyway.
        self._changing, self._writing = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
        with self._engine.begin() as connection:
            # Unlike `!=`, two ranges use the index.
            connection.execute(
                delete(snapshots).where(or_(snapshots.c.edition < EDITION, snapshots.c.edition > EDITION))
            )

    def close(self) -> None:
        for threads in (self._changing, self._writing):
            threads.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    async def read(
        self,
        query: Callable[Concatenate[Queries, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Run a query that takes `Queries`, such as one of its methods, in a transaction."""
        return await self.query(lambda connection: query(Queries(connection), *arguments, **keywords))

    async def change(
        self,
        edit: Callable[Concatenate[Change, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Run an edit that takes a `Change` in a transaction, and tell the listeners once it has committed."""

        def apply(connection: Connection) -> tuple[int, _Result]:
            change = Change(connection)
            return change.number, edit(change, *arguments, **keywords)

        number, result = await self._transact(self._changing, apply)
        for listener in self.listeners:
            await listener(number)
        return result

    async def put_snapshot(self, key: str, digest: str, data: bytes) -> None:
        with suppress(IntegrityError):  # Another writer's copy is as good, or the schema has been deleted.
            await self.write(lambda connection: put_snapshot(connection, key, digest, data))

    async def query(self, work: Callable[[Connection], _Result]) -> _Result:
        """Run a function that reads from a plain connection, in a transaction."""
        return await self._transact(None, work)

    async def write(self, work: Callable[[Connection], _Result]) -> _Result:
        """Run a write that is no change to the registry, such as a snapshot's, and so need not wait for its lock."""
        return await self._transact(self._writing, work)

    async def _transact(self, threads: Executor | None, work: Callable[[Connection], _Result]) -> _Result:
        def run() -> _Result:
            with self._engine.begin() as connection:
                return work(connection)

        return await asyncio.get_running_loop().run_in_executor(threads, run)
