import asyncio

import psutil
import pytest

from compiler_service import GrammarError
from compiler_service.compile.jobs import CompileJob
from compiler_service.workers.pool import WorkerLostError, WorkerPool
from guiderail_shared.grammar.source import CompileOptions, Source
from guiderail_shared.runtime.tasks import SingleFlight
from shared import Snapshot
from tests.support.matching import accepts
from tests.support.services import eventually

QUICK = CompileJob(Source(kind="regex", text="a"), CompileOptions())
SLOW = CompileJob(
    Source.of_schema({"anyOf": [{"pattern": f"^[xy]*x[xy]{{12}}{n}$"} for n in range(500)]}), CompileOptions()
)


def worker_processes():
    children = ((child, child.as_dict(["cmdline"])["cmdline"] or ()) for child in psutil.Process().children())
    return [child for child, command in children if "compiler_service.workers.process" in command]


async def test_a_slow_job_holds_up_no_other_and_a_killed_worker_is_replaced():
    workers, others = WorkerPool(2), worker_processes()
    await workers.start()
    (busy,) = set(worker_processes()) - set(others)
    try:
        slow = asyncio.create_task(workers.run(SLOW))
        await asyncio.sleep(0)
        assert accepts(Snapshot.from_bytes((await workers.run(QUICK)).snapshot), "a")
        assert not slow.done()
        busy.kill()
        with pytest.raises(WorkerLostError):
            await slow
        assert await workers.run(QUICK)
    finally:
        await workers.stop()
    assert worker_processes() == others


async def test_a_job_past_its_time_is_refused_and_its_worker_ended():
    workers, others = WorkerPool(1, seconds=1), worker_processes()
    await workers.start()
    try:
        with pytest.raises(GrammarError, match="limit of 1 seconds"):
            await workers.run(SLOW)
        assert worker_processes() == others
        assert await workers.run(QUICK)
    finally:
        await workers.stop()


async def test_a_job_that_nobody_waits_for_gives_up_its_worker():
    workers, flights = WorkerPool(1, seconds=200), SingleFlight()
    await workers.start()
    try:
        callers = [asyncio.create_task(flights.run("slow", lambda: workers.run(SLOW))) for _ in range(2)]
        await asyncio.sleep(0.1)
        busy = worker_processes()
        callers[0].cancel()
        await asyncio.sleep(1.5)
        assert worker_processes() == busy
        callers[1].cancel()
        await eventually(lambda: not busy[-1].is_running(), seconds=3)
        assert await workers.run(QUICK)
    finally:
        await workers.stop()


async def test_a_job_that_raises_is_refused_and_its_worker_goes_on():
    workers = WorkerPool(1)
    await workers.start()
    try:
        before = worker_processes()
        with pytest.raises(GrammarError, match="failed on this grammar, with ValueError"):
            await workers.call(int, "one")
        assert await workers.run(QUICK)
        assert worker_processes() == before
    finally:
        await workers.stop()
