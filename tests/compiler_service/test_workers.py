import asyncio

import psutil
import pytest

from compiler_service import GrammarError
from compiler_service.workers import Job, WorkerLostError, Workers
from shared import Snapshot
from shared.plan import Options, Source
from tests.support.matching import accepts

QUICK = Job(Source(kind="regex", text="a"), Options())
SLOW = Job(Source.of_schema({"anyOf": [{"pattern": f"^[xy]*x[xy]{{12}}{n}$"} for n in range(500)]}), Options())


def worker_processes():
    return [child for child in psutil.Process().children() if "compiler_service.worker" in child.cmdline()]


async def test_a_slow_job_holds_up_no_other_and_a_killed_worker_is_replaced():
    workers, others = Workers(2), worker_processes()
    await workers.start()
    (busy,) = set(worker_processes()) - set(others)
    try:
        slow = asyncio.create_task(workers.run(SLOW))
        await asyncio.sleep(0)
        assert accepts(Snapshot.from_bytes(await workers.run(QUICK)), "a")
        assert not slow.done()
        busy.kill()
        with pytest.raises(WorkerLostError):
            await slow
        assert await workers.run(QUICK)
    finally:
        await workers.stop()
    assert worker_processes() == others


async def test_a_job_past_its_time_is_refused_and_its_worker_ended():
    workers, others = Workers(1, seconds=1), worker_processes()
    await workers.start()
    try:
        with pytest.raises(GrammarError, match="limit of 1 seconds"):
            await workers.run(SLOW)
        assert worker_processes() == others
        assert await workers.run(QUICK)
    finally:
        await workers.stop()
