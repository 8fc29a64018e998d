"""Both databases: their migrations, and several processes writing to one."""

import asyncio
import sys
import threading
from contextlib import ExitStack

import aiohttp
import pytest

from benchmarks.cluster import Service, send
from benchmarks.processes import Program, free_port
from compiler_service.registry.queries import Queries
from compiler_service.registry.store import Store
from guiderail_shared.runtime.errors import StartupError
from tests.support.databases import KINDS, database
from tests.support.services import registry
from tests.support.sql import differences, execute


@pytest.fixture(params=KINDS)
def url(request, tmp_path):
    with database(request.param, tmp_path) as address:
        yield address


async def test_the_migrations_make_the_tables_that_the_code_expects_and_refuse_later_ones(url, tmp_path):
    assert differences(url) == []
    execute(url, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StartupError, match="later release"):
        async with registry(tmp_path, database_url=url):
            pass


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
