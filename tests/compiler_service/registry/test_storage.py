"""Both databases: their migrations, and several processes writing to one.

`tests/releases` has a dump from each release, in which `ticket` has the versions and the label below. A release with
a new revision adds one, made with SQLite's `.dump` and with `pg_dump --inserts --no-owner`. Old ones never change.
"""

import asyncio
import sqlite3
import sys
import threading
from contextlib import ExitStack, closing

import aiohttp
import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from benchmarks.cluster import Service, send
from benchmarks.processes import Program, free_port
from compiler_service.registry.database import open_database
from compiler_service.registry.queries import Queries
from compiler_service.registry.store import Store
from compiler_service.registry.tables import metadata
from guiderail_shared.runtime.errors import StartupError
from tests.support.databases import KINDS, database
from tests.support.paths import RELEASES
from tests.support.services import registry


@pytest.fixture(params=KINDS)
def url(request, tmp_path):
    with database(request.param, tmp_path) as address:
        yield address


def execute(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(script)


def differences(url):
    engine = open_database(url)
    with engine.connect() as connection:
        found = compare_metadata(MigrationContext.configure(connection), metadata)
    engine.dispose()
    return found


async def test_the_migrations_make_the_tables_that_the_code_expects_and_refuse_later_ones(url, tmp_path):
    assert differences(url) == []
    execute(url, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StartupError, match="later release"):
        async with registry(tmp_path, database_url=url):
            pass


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASES.glob("[0-9a-f]" * 7)))
async def test_a_database_of_each_released_revision_is_taken_up(url, release, tmp_path_factory):
    execute(url, (RELEASES / release / f"registry.{url.partition(':')[0]}.sql").read_text())
    async with registry(tmp_path_factory.mktemp("old"), database_url=url) as http:

        async def reply(method, path, body=None):
            return await (await http.request(method, f"/subjects/ticket{path}", json=body)).json()

        production = await reply("GET", "/versions/production")
        assert list((await reply("GET", "/versions/1/schema"))["properties"]) == ["why", "answer"]
        assert (await reply("POST", "/versions", production | {"id": None, "version": None}))["version"] == 1
        assert (await reply("POST", "/versions/1/check", {"text": '{"why": "a", "answer": 7}'}))["match"]["matches"]
        assert await reply("GET", "/versions?deletedOnly=true") == [2]
        assert (await reply("POST", "/versions", {"schema": {"type": "null"}}))["error_code"] == 40901
        assert (await reply("POST", "/versions", {"schema": {}})).items() >= {"version": 3, "id": 4}.items()
    assert differences(url) == []


async def test_two_compilers_that_start_and_register_at_once_give_gapless_distinct_versions(url, tmp_path):
    def start(port):
        flags = "--registry-port", port, "--database-url", url, "--link", f"tcp://127.0.0.1:{free_port()}"
        command = sys.executable, "-m", "guiderail", "compiler", *flags, "--compile-workers", 1
        return Service(stack.enter_context(Program(command, tmp_path / f"{port}.log")), f"http://127.0.0.1:{port}")

    with ExitStack() as stack:
        compilers = [start(free_port()), start(free_port())]
        for compiler in compilers:
            compiler.wait()
        async with aiohttp.ClientSession() as http:
            replies = await asyncio.gather(
                *(
                    send(http, "POST", f"{compiler.url}/subjects/race/versions", {"schema": {"const": n}})
                    for n in range(30)
                    for compiler in compilers
                )
            )
    numbers = [reply["version"] for _, reply in replies]
    assert numbers[::2] == numbers[1::2] and sorted(numbers[::2]) == list(range(1, 31))


async def test_reads_go_on_while_many_changes_wait(tmp_path):
    store, gate = Store(f"sqlite:///{tmp_path}/db"), threading.Event()
    changes = asyncio.gather(*(store.change(lambda _: gate.wait(20)) for _ in range(40)))
    await asyncio.sleep(0.05)
    assert await asyncio.wait_for(store.read(Queries.sequence), 10) == 0
    gate.set()
    assert all(await changes)
    store.close()
