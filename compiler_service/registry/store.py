"""Runs the registry's SQL in threads, so that a slow database holds up only those who need it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, delete, insert, or_, select
from sqlalchemy.exc import IntegrityError

from compiler_service.registry.change import Change
from compiler_service.registry.database import open_database
from compiler_service.registry.reading import Reading
from compiler_service.registry.tables import schemas, snapshots
from shared.plan import EDITION

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Store:
    def __init__(self, url: str | URL) -> None:
        self.listeners: list[Callable[[int], Awaitable[None]]] = []  # Given the number of each change made here.
        self._engine = open_database(url)
        with self._engine.begin() as connection:
            # Unlike `!=`, two ranges use the index.
            connection.execute(
                delete(snapshots).where(or_(snapshots.c.edition < EDITION, snapshots.c.edition > EDITION))
            )

    def close(self) -> None:
        self._engine.dispose()

    async def read(
        self,
        query: Callable[Concatenate[Reading, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        return await self.transact(lambda connection: query(Reading(connection), *arguments, **keywords))

    async def change(
        self,
        edit: Callable[Concatenate[Change, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        def apply(connection: Connection) -> tuple[int, _Result]:
            change = Change(connection)
            return change.number, edit(change, *arguments, **keywords)

        number, result = await self.transact(apply)
        for listener in self.listeners:
            await listener(number)
        return result

    async def put_snapshot(self, plan_key: str, digest: str, data: bytes) -> None:
        def put(connection: Connection) -> None:
            schema_id = select(schemas.c.id).where(schemas.c.digest == digest).scalar_subquery()
            connection.execute(delete(snapshots).where(snapshots.c.plan_key == plan_key))
            connection.execute(
                insert(snapshots).values(plan_key=plan_key, schema_id=schema_id, edition=EDITION, data=data)
            )

        with suppress(IntegrityError):  # Another writer's copy is as good, or the schema has been deleted.
            await self.transact(put)

    async def transact(self, work: Callable[[Connection], _Result]) -> _Result:
        def run() -> _Result:
            with self._engine.begin() as connection:
                return work(connection)

        return await asyncio.to_thread(run)
