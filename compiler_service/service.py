"""Puts the compiler service together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web
from alembic.util import CommandError
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from compiler_service.api.app import application
from compiler_service.publishing.publisher import Publisher
from compiler_service.registry.catalog import Catalog
from compiler_service.registry.database import cause_of
from compiler_service.registry.store import Store
from compiler_service.workers.pool import WorkerLostError, WorkerPool
from guiderail_shared.http.access import NO_KEYS, Access
from guiderail_shared.http.serving import SETTLE
from guiderail_shared.runtime.errors import StartupError


@asynccontextmanager
async def compiler_service(
    *,
    data_dir: Path,
    link: str,
    link_key: str | None = None,
    database_url: str | None = None,
    workers: int = 4,
    access: Access = NO_KEYS,
    inference_url: str | None = None,
) -> AsyncIterator[web.Application]:
    """Open the database, start the compile workers and the publisher, and yield the registry's HTTP application.

    Raises `StartupError` if one of them cannot start. All are stopped when the block ends.
    """
    async with AsyncExitStack() as stack:
        store = _open_store(data_dir, database_url)
        stack.callback(store.close)
        pool = WorkerPool(workers)
        stack.push_async_callback(pool.stop)
        catalog = Catalog(store, pool)
        publisher = Publisher(catalog, link, link_key)
        stack.push_async_callback(publisher.stop)
        try:
            await pool.start()
        except WorkerLostError as error:
            raise StartupError(str(error)) from None
        app = application(catalog, access, inference_url)
        app[SETTLE] = publisher.settle
        yield app


def _open_store(data_dir: Path, url: str | None) -> Store:
    try:
        if url is None:
            data_dir.mkdir(parents=True, exist_ok=True)
        return Store(url or URL.create("sqlite", database=str(data_dir / "registry.db")))
    except CommandError as error:
        raise StartupError(f"the registry's database is of a later release: {error}") from None
    except (OSError, ValueError, ImportError, SQLAlchemyError) as error:
        raise StartupError(f"cannot open the registry's database: {cause_of(error)}") from None
