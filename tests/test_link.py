"""A real compiler service and a decoder's `Plans`, joined by real sockets."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager

import pytest
import zmq

from compiler_service.workers import Workers
from decode_service.grammars.disk import Disk
from decode_service.grammars.link import RefusedError
from decode_service.grammars.plans import Constraint, Plans
from shared import Snapshot, wire
from shared.plan import Options, Source
from tests.support.matching import BYTES, accepts
from tests.support.services import eventually, registry


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("link")  # A socket's path must be short.


@pytest.fixture
def jobs(monkeypatch):
    done, run = [], Workers.run
    monkeypatch.setattr(Workers, "run", lambda self, job: done.append(job) or run(self, job))
    return done


@asynccontextmanager
async def decoder(folder):
    plans = Plans(
        f"ipc://{folder}/link", Disk(folder / "decoder"), BYTES, "model", "revision", lambda hit: None, 1 << 20
    )
    try:
        yield plans
    finally:
        await plans.link.stop()


async def register(http, subject, schema):
    assert (await http.post(f"/subjects/{subject}/versions", json={"schema": schema})).status == 200


async def allows(plans, grammar, text, **options):
    enforced = await plans.get(
        Constraint(grammar if isinstance(grammar, str) else Source.of_schema(grammar), Options(**options))
    )
    return accepts(Snapshot.from_bytes(enforced.plan.snapshot), text)


async def test_pushed_versions_outlast_the_compiler_and_a_restart_of_the_decoder(folder):
    disk = Disk(folder / "decoder")
    async with registry(folder) as http:
        await register(http, "early", {"const": 1})
        async with decoder(folder):
            await eventually(lambda: disk.version("early/latest"))
            await register(http, "late", {"const": 2})
            await eventually(lambda: disk.version("late/latest") and disk.version("late/1"))
    async with decoder(folder) as plans:
        assert await allows(plans, "early/latest", "1")
        assert await allows(plans, "late/1", "2")
        with pytest.raises(RefusedError) as caught:
            await allows(plans, {"const": 3}, "3")
        assert caught.value.reason == "compiler_unavailable"
        async with registry(folder) as http:
            await register(http, "late", {"const": 4})
            await eventually(lambda: disk.version("late/latest").version == 2)
            assert await allows(plans, {"const": 3}, "3")


async def test_latest_is_the_new_version_as_soon_as_its_registration_returns(folder):
    async with registry(folder) as http, decoder(folder) as plans:
        for number in range(5):
            await register(http, "n", {"const": number})
            assert await allows(plans, "n/latest", str(number))
            assert await allows(plans, {"items": {"$ref": "registry:n/latest"}}, f"[{number}]")
        await register(http, "pair", {"items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"$ref": "registry:n/2"}}})
        assert await allows(plans, {"items": {"$ref": "registry:pair/1"}}, "[[1, 1]]")
        assert await allows(plans, "pair/1", "[1,1]", whitespace="compact")
        assert not await allows(plans, "pair/1", "[1,1]")


async def test_identical_misses_compile_once_and_refusals_name_their_cause(folder, jobs):
    async with registry(folder), decoder(folder) as plans:
        assert all(await asyncio.gather(*(allows(plans, {"const": 1}, "1") for _ in range(20))))
        assert len(jobs) == 1
        for grammar, reason, cause in (
            ({"not": 1}, "invalid_grammar", "#/not"),
            ("nobody/1", "grammar_not_found", "nobody"),
            ("nobody", "invalid_grammar", "SUBJECT/latest"),
        ):
            with pytest.raises(RefusedError, match=cause) as caught:
                await allows(plans, grammar, "")
            assert caught.value.reason == reason


async def test_a_compile_is_cancelled_when_its_last_request_leaves(folder, monkeypatch):
    running = set()

    async def run_for_ever(self, job):
        running.add(job.source)
        try:
            await asyncio.Event().wait()
        finally:
            running.remove(job.source)

    monkeypatch.setattr(Workers, "run", run_for_ever)
    async with registry(folder), decoder(folder) as plans:
        request = asyncio.create_task(allows(plans, {"const": 1}, "1"))
        await eventually(lambda: running)
        request.cancel()
        await eventually(lambda: not running)


async def test_damaged_snapshots_are_rebuilt_on_both_sides(folder):
    async with registry(folder) as http:
        await register(http, "n", {"const": 1})
        async with decoder(folder) as plans:
            await eventually(lambda: Disk(folder / "decoder").version("n/latest"))
            (path,) = (folder / "decoder").glob("*.snapshot")
            path.write_bytes(path.read_bytes()[:-1])
            with sqlite3.connect(folder / "registry.db") as database:
                database.execute("UPDATE snapshots SET data = x'00'")
            assert await allows(plans, "n/1", "1")


async def test_the_compiler_drops_bad_frames_and_repeats_a_push_until_it_is_acknowledged(folder, monkeypatch):
    monkeypatch.setattr("compiler_service.publisher._ACK_SECONDS", 0.2)
    monkeypatch.setattr("compiler_service.publisher._QUIET_SECONDS", 0.05)

    async def next_push():
        while not isinstance(message := wire.decode(await socket.recv()), wire.Push):
            pass
        return message

    async with registry(folder) as http:
        await register(http, "a", {})
        await register(http, "b", {})
        with wire.open_socket(zmq.DEALER) as socket:
            socket.connect(f"ipc://{folder}/link")
            hello = wire.Hello(model="m", revision="r", vocabulary=BYTES.to_bytes(), held=[])
            broken = hello.model_copy(update={"vocabulary": b"\x01"})
            for frame in (
                b"",
                b"\xc1",
                b"\x81\x90\x01",
                wire.encode(hello)[:-5],
                wire.encode(broken),
                wire.encode(hello),
            ):
                await socket.send(frame)
            first = await next_push()
            assert await next_push() == first
            await socket.send(wire.encode(wire.Ack(sequence=first.version.sequence)))
            while (push := await next_push()) == first:
                pass
            assert (first.version.subject, push.version.subject) == ("a", "b")
            assert first.snapshot and push.snapshot is None  # It has the same content.
