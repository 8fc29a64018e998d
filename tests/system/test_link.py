"""A real compiler service and a decoder's `SnapshotStore`, joined by real sockets."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest
import zmq
from sqlalchemy import update

from benchmarks.processes import free_port
from compiler_service.registry.database import open_database
from compiler_service.registry.tables import snapshots
from compiler_service.workers.pool import WorkerPool
from decode_service.grammars.disk import DiskCache
from decode_service.grammars.link import RefusedError
from decode_service.grammars.store import Constraint, DecoderIdentity, SnapshotStore
from guiderail_shared.grammar.source import SERVED, Binding, Source, Version
from guiderail_shared.http.serving import SETTLE
from guiderail_shared.link import sockets, wire
from shared import Snapshot
from tests.support.databases import KINDS, database
from tests.support.matching import BYTES, accepts
from tests.support.paths import RELEASES
from tests.support.services import eventually, registry

HELLO = wire.Hello(id="raw", model="m", revision="r", vocabulary=BYTES.to_bytes(), held=[])


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("link")  # A socket's path must be short.


@pytest.fixture
def jobs(monkeypatch):
    done, run = [], WorkerPool.run
    monkeypatch.setattr(WorkerPool, "run", lambda self, job: done.append(job) or run(self, job))
    return done


@asynccontextmanager
async def decoder(folder, link=None, key=None, defaults=SERVED):
    disk, identity = DiskCache(folder / "decoder"), DecoderIdentity(folder.name, "model", "revision", BYTES)
    store = SnapshotStore(link or f"ipc://{folder}/link", key, disk, identity, lambda hit: None, 1 << 20, defaults)
    try:
        yield store
    finally:
        await store.link.stop()
        disk.close()


async def until_held(http, reference, decoders=1):
    subject, version = reference.split("/")
    async with asyncio.timeout(30):
        while True:
            listed = await (await http.get(f"/subjects/{subject}/versions/{version}/decoders")).json()
            if [one["holds"] and one["in_step"] for one in listed] == [True] * decoders:
                return listed
            await asyncio.sleep(0.02)


async def refusal(store, grammar):
    with pytest.raises(RefusedError) as caught:
        await allows(store, grammar, "")
    return caught.value.reason


async def register(http, subject, schema):
    assert (await http.post(f"/subjects/{subject}/versions", json={"schema": schema})).status == 200


async def allows(store, grammar, text, **options):
    resolved = await store.get(
        Constraint(
            grammar if isinstance(grammar, str) else Source.of_schema(grammar), SERVED.model_copy(update=options)
        )
    )
    return accepts(Snapshot.from_bytes(resolved.snapshot.data), text)


async def test_pushed_versions_outlast_the_compiler_and_a_restart_of_the_decoder(folder):
    async with registry(folder) as http:
        await register(http, "early", {"const": 1})
        async with decoder(folder):
            await until_held(http, "early/1")
            await register(http, "late", {"const": 2})
            await until_held(http, "late/1")
        await http.delete("/subjects/early")
        await register(http, "late", {"const": 4})
    async with decoder(folder) as store:
        assert await allows(store, "early/latest", "1")
        assert await allows(store, "late/latest", "2")
        assert await refusal(store, {"const": 3}) == "compiler_unavailable"
        async with registry(folder) as http:
            await until_held(http, "late/2")
            assert await allows(store, {"const": 3}, "3")
        await eventually(lambda: not store.link.up.is_set())
        assert await allows(store, "late/latest", "4")
        assert await refusal(store, "early/1") == "compiler_unavailable"
        assert len(list(folder.glob("decoder/snapshots/*"))) == 2


async def test_versions_are_pushed_under_the_decoders_own_defaults(folder):
    async with registry(folder) as http, decoder(folder, defaults=SERVED.model_copy(update={"whitespace": "compact"})):
        await register(http, "t", {"const": [1, 2]})
        await until_held(http, "t/1")
    async with decoder(folder) as store:
        assert await allows(store, "t/1", "[1,2]", whitespace="compact")
        assert await refusal(store, "t/1") == "compiler_unavailable"


async def test_a_folder_from_the_first_release_serves_until_the_compiler_is_back(folder):
    shutil.copytree(RELEASES / "844fc8a" / "snapshots", folder / "decoder" / "snapshots")
    schema = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 2}}}
    version = Version(subject="t", version=1, kind="json_schema", digest=Source.of_schema(schema).digest({}))
    disk = DiskCache(folder / "decoder")
    disk.bind([Binding(reference="t/1", sequence=1, version=version)])
    disk.close()
    async with decoder(folder) as store:
        assert await allows(store, "t/1", '{"a": 1, "b": 2}') and not await allows(store, "t/1", '{"b":2,"a":1}')
        with pytest.raises(RefusedError):
            await allows(store, "t/1", "{}", whitespace="compact")
        async with registry(folder) as http:
            await register(http, "t", schema)
            await until_held(http, "t/1")
            assert await allows(store, "t/1", '{"b":2,"a":1}')


@pytest.mark.parametrize("kind", KINDS)
async def test_a_change_through_either_compiler_reaches_both_decoders(tmp_path_factory, kind):
    here, there = tmp_path_factory.mktemp("a"), tmp_path_factory.mktemp("b")
    with database(kind, here) as url:
        async with (
            registry(here, database_url=url) as one,
            registry(there, database_url=url) as other,
            decoder(here) as near,
            decoder(there) as far,
        ):
            await register(one, "t", {"const": 1})
            await register(other, "t", {"const": 2})
            assert [entry["id"] for entry in await until_held(one, "t/2", 2)] == [here.name, there.name]
            for number in (2, 1):
                await one.put("/subjects/t/labels/production", json={"version": number})
                assert all([await allows(store, "t/production", str(number)) for store in (near, far)])
            await one.delete("/subjects/t")
            await one.delete("/subjects/t?permanent=true")
            await register(other, "t", {"const": 3})
            await until_held(other, "t/1", 2)
            for store in (near, far):
                assert await allows(store, "t/1", "3")
                assert {await refusal(store, name) for name in ("t/2", "t/production")} == {"grammar_not_found"}


async def test_latest_is_the_new_version_as_soon_as_its_registration_returns(folder):
    async with registry(folder) as http, decoder(folder) as store:
        for number in range(5):
            await register(http, "n", {"const": number})
            assert await allows(store, "n/latest", str(number))
            assert await allows(store, {"items": {"$ref": "registry:n/latest"}}, f"[{number}]")
        await register(http, "pair", {"items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"$ref": "registry:n/2"}}})
        assert await allows(store, {"items": {"$ref": "registry:pair/1"}}, "[[1, 1]]")
        assert await allows(store, "pair/1", "[1,1]", whitespace="compact")
        assert not await allows(store, "pair/1", "[1,1]", whitespace="spaced")


async def test_identical_misses_compile_once_and_refusals_name_their_cause(folder, jobs):
    async with registry(folder), decoder(folder) as store:
        assert all(await asyncio.gather(*(allows(store, {"const": 1}, "1") for _ in range(20))))
        assert sum("const" in job.source.text for job in jobs) == 1
        for grammar, reason, cause in (
            ({"not": 1}, "invalid_grammar", "#/not"),
            ("nobody/1", "grammar_not_found", "nobody"),
            ("nobody", "invalid_grammar", "SUBJECT/latest"),
        ):
            with pytest.raises(RefusedError, match=cause) as caught:
                await allows(store, grammar, "")
            assert caught.value.reason == reason


async def test_two_decoders_cannot_share_a_folder(folder):
    async with decoder(folder):
        with pytest.raises(OSError, match="another decoder"):
            DiskCache(folder / "decoder")


async def test_a_draining_compiler_first_answers_its_decoders(folder, monkeypatch):
    asked, run = asyncio.Event(), WorkerPool.run

    async def run_slowly(self, job):
        if "const" in job.source.text:
            asked.set()
            await asyncio.sleep(0.3)
        return await run(self, job)

    monkeypatch.setattr(WorkerPool, "run", run_slowly)
    async with decoder(folder) as store:
        async with registry(folder) as http:
            request = asyncio.create_task(allows(store, {"const": 1}, "1"))
            await asked.wait()
            await http.app[SETTLE]()
        assert await request


async def test_a_compile_is_cancelled_when_its_last_request_leaves(folder, monkeypatch):
    running = set()

    async def run_for_ever(self, job):
        running.add(job.source.text)
        try:
            await asyncio.Event().wait()
        finally:
            running.remove(job.source.text)

    monkeypatch.setattr(WorkerPool, "run", run_for_ever)
    async with registry(folder), decoder(folder) as store:
        request = asyncio.create_task(allows(store, {"const": 1}, "1"))
        await eventually(lambda: '{"const":1}' in running)
        request.cancel()
        await eventually(lambda: '{"const":1}' not in running)


@pytest.mark.parametrize("kind", KINDS)
async def test_damaged_and_outdated_snapshots_are_rebuilt_on_both_sides(folder, kind):
    def other_format(data):
        return data[:4] + b"\x63" + data[5:]

    with database(kind, folder) as url:
        async with registry(folder, database_url=url) as http:
            engine = open_database(url)
            for number, spoil in enumerate((lambda data: data[:-1], other_format), 1):
                await register(http, "n", {"const": number})
                async with decoder(folder):
                    await until_held(http, f"n/{number}")
                for path in folder.glob("decoder/snapshots/*/*"):
                    path.write_bytes(spoiled := spoil(path.read_bytes()))
                (folder / "decoder" / "bindings.db").write_bytes(b"damaged" * 1000)
                with engine.begin() as connection:
                    connection.execute(update(snapshots).values(data=spoiled))
                async with decoder(folder) as store:
                    assert await allows(store, f"n/{number}", str(number))
            engine.dispose()


async def test_only_a_decoder_with_the_links_key_is_served(folder, caplog):
    link, key = f"tcp://127.0.0.1:{free_port()}", "the secret of this link"
    async with (
        registry(folder, link=link, link_key=key) as http,
        decoder(folder / "wrong", link, "another secret entirely") as wrong,
        decoder(folder / "plain", link) as plain,
        decoder(folder / "right", link, key) as right,
    ):
        # It knows the compiler's public key, but its own pair is not the one that is expected.
        curve = sockets.Curve.of(key)._replace(decoder=sockets.Keys(*zmq.curve_keypair()))
        with sockets.open_socket(zmq.DEALER, curve) as stranger:
            stranger.connect(link)
            await stranger.send(wire.encode(HELLO))
            await register(http, "a", {"const": 1})
            assert set(await asyncio.gather(refusal(wrong, "a/1"), refusal(plain, "a/1"))) == {"compiler_unavailable"}
            assert [entry["id"] for entry in await until_held(http, "a/1")] == ["right"]
        assert await allows(right, "a/1", "1")
    assert "refused a connection" in caplog.text and "same --link-key" in caplog.text


def bad_frames(good):
    return b"", b"\xc1", b"\x81\x90\x01", good[:-5], good[:9] + b"?" + good[10:], b"\0" * (wire.MAX_FRAME + 1)


async def test_the_compiler_drops_bad_frames_and_repeats_what_is_not_acknowledged(folder, monkeypatch, caplog):
    monkeypatch.setattr("compiler_service.publishing.session._ACK_SECONDS", 0.2)
    monkeypatch.setattr("compiler_service.publishing.session._RETRY_SECONDS", 0.05)
    monkeypatch.setattr(wire, "MAX_FRAME", 1 << 20)

    async def receive(kind):
        while not isinstance(message := wire.decode(await socket.recv_multipart()), kind):
            pass
        return message

    async with registry(folder) as http:
        await register(http, "a", {})
        with sockets.open_socket(zmq.DEALER) as socket:
            socket.connect(f"ipc://{folder}/link")
            await socket.send(b"\0" * 3 * wire.MAX_FRAME)
            await eventually(lambda: "ZeroMQ dropped" in caplog.text)
        with sockets.open_socket(zmq.DEALER) as socket:
            socket.connect(f"ipc://{folder}/link")
            frames = *bad_frames(wire.encode(HELLO)), wire.encode(HELLO.model_copy(update={"vocabulary": b"\x01"}))
            for frame in (*frames, wire.encode(HELLO)):
                await socket.send(frame)
            changes = await receive(wire.Changes)
            assert await receive(wire.Changes) == changes
            assert caplog.text.count("dropped a frame") == len(frames) and "past the limit" in caplog.text
            await socket.send(wire.encode(wire.Ack(sequence=changes.sequence)))
            push = await receive(wire.Push)
            assert await receive(wire.Push) == push
            await socket.send(wire.encode(wire.Holding(digests=[push.digest], is_held=True)))
            await until_held(http, "a/1")


async def test_a_decoder_drops_bad_frames_and_connects_again_after_one_that_ends_the_link(folder, monkeypatch, caplog):
    monkeypatch.setattr(wire, "MAX_FRAME", 1 << 20)
    damaged = wire.Push.model_construct(digest="0" * 64, snapshot=b"GRSN")
    with sockets.open_socket(zmq.ROUTER) as compiler:
        compiler.bind(f"ipc://{folder}/link")
        async with decoder(folder) as store:
            address, _ = await compiler.recv_multipart()
            frames = *bad_frames(wire.encode(wire.Welcome())), wire.encode(damaged)
            for frame in (*frames, wire.encode(wire.Welcome())):
                await compiler.send_multipart([address, frame])
            await store.link.up.wait()
            assert caplog.text.count("dropped a frame") == len(frames)
            request = asyncio.create_task(refusal(store, {"const": 1}))
            answer = wire.Compiled(id=wire.decode((await compiler.recv_multipart())[1:]).id, snapshot=b"GRSN")
            await compiler.send_multipart([address, wire.encode(answer)])
            assert await request == "compiler_unavailable"
            await compiler.send_multipart([address, b"\0" * 3 * wire.MAX_FRAME])
            assert isinstance(wire.decode((await compiler.recv_multipart())[1:]), wire.Hello)
