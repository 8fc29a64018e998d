"""The compiler's end of the link: welcomes decoders, pushes versions to them, and answers their misses.

All that it knows of a decoder comes from that connection's hello, so either side may restart at any time.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import zmq

from compiler_service.errors import GrammarError
from compiler_service.registry.catalog import Catalog
from compiler_service.registry.store import NotFoundError
from compiler_service.workers import WorkerLostError
from shared import wire
from shared.plan import Options, Version, escape_surrogates, plan_key
from shared.serving import StartupError
from shared.tasks import Background
from shared.vocabulary import Vocabulary

_QUIET_SECONDS = 2  # How long to wait for news before looking in the database, where another compiler may write.
_ACK_SECONDS = 10
_log = logging.getLogger(__name__)


@dataclass
class _Decoder:
    address: bytes
    vocabulary: Vocabulary
    held: set[str]
    news: asyncio.Event = field(default_factory=asyncio.Event)
    acks: asyncio.Queue[int] = field(default_factory=asyncio.Queue)
    answers: WeakValueDictionary[int, asyncio.Task[None]] = field(default_factory=WeakValueDictionary)


class Publisher:
    def __init__(self, catalog: Catalog, endpoint: str) -> None:
        self._catalog = catalog
        self._decoders: dict[bytes, _Decoder] = {}
        self._background = Background()
        self._socket = wire.open_socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self._socket.close()
            raise StartupError(f"cannot bind the link to {endpoint}: {error.strerror}") from None
        catalog.listeners.append(self._announce)
        self._background.start(self._listen())

    async def stop(self) -> None:
        await self._background.stop()
        self._socket.close()

    def _announce(self) -> None:
        for decoder in self._decoders.values():
            decoder.news.set()

    async def _listen(self) -> None:
        while True:
            address, *frames = await self._socket.recv_multipart()
            try:
                self._dispatch(address, wire.decode(b"".join(frames)))
            except ValueError as error:
                _log.warning("dropped a frame from the link: %s", str(error).partition("\n")[0])

    def _dispatch(self, address: bytes, message: wire.Message) -> None:
        match message:
            case wire.Hello(protocol=wire.PROTOCOL):
                decoder = _Decoder(address, Vocabulary.from_bytes(message.vocabulary), set(message.held))
                self._decoders[address] = decoder
                self._background.start(self._keep_in_step(decoder))
                _log.info("a decoder for %s has connected", message.model)
            case wire.Hello():
                raise ValueError(f"a decoder speaks protocol {message.protocol}, not {wire.PROTOCOL}")
            case wire.Ack() if address in self._decoders:
                self._decoders[address].acks.put_nowait(message.sequence)
            case wire.Resolve() | wire.Compile() if address in self._decoders:
                decoder = self._decoders[address]
                decoder.answers[message.id] = self._background.start(self._answer(decoder, message))
            case wire.Cancel() if address in self._decoders:
                if answer := self._decoders[address].answers.get(message.id):
                    answer.cancel()
            case _:
                raise ValueError(f"'{message.type}' was not expected")

    async def _keep_in_step(self, decoder: _Decoder) -> None:
        sequence: int | None = None
        while self._decoders.get(decoder.address) is decoder and await self._send(decoder, wire.Welcome()):
            decoder.news.clear()
            try:
                for version in await asyncio.to_thread(self._due, sequence):
                    await self._push(decoder, version)
                    sequence = version.sequence
            except Exception as error:
                _log.warning("a push failed and will be repeated: %r", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(decoder.news.wait(), _QUIET_SECONDS)

    def _due(self, sequence: int | None) -> list[Version]:
        store = self._catalog.store
        return store.newest_versions() if sequence is None else store.versions_after(sequence)

    async def _push(self, decoder: _Decoder, version: Version) -> None:
        key = plan_key(version.digest, Options(), decoder.vocabulary.fingerprint)
        snapshot = None
        if key not in decoder.held:
            # A request for it will be told why it failed. It must not hold up later versions.
            with suppress(GrammarError, WorkerLostError):
                snapshot = await self._catalog.registered_snapshot(version, Options(), decoder.vocabulary)
        if not await self._send(decoder, wire.Push(version=version, snapshot=snapshot)):
            raise ConnectionError("the decoder has left")
        async with asyncio.timeout(_ACK_SECONDS):
            while await decoder.acks.get() != version.sequence:
                pass
        decoder.held.add(key)

    async def _answer(self, decoder: _Decoder, question: wire.Resolve | wire.Compile) -> None:
        try:
            answer = await self._work_out(question, decoder.vocabulary)
        except GrammarError as error:
            answer = wire.Refusal(id=question.id, reason="invalid_grammar", message=escape_surrogates(str(error)))
        except NotFoundError as error:
            answer = wire.Refusal(id=question.id, reason="grammar_not_found", message=f"{error} in the registry")
        except Exception:
            _log.exception("a decoder's question could not be answered")
            answer = wire.Refusal(id=question.id, reason="compiler_unavailable", message="the compiler failed")
        await self._send(decoder, answer)

    async def _work_out(self, question: wire.Resolve | wire.Compile, vocabulary: Vocabulary) -> wire.Message:
        if isinstance(question, wire.Resolve):
            return wire.Resolved(id=question.id, version=await self._catalog.resolve(question.reference))
        grammar, options = question.grammar, question.options
        if isinstance(grammar, Version):
            snapshot = await self._catalog.registered_snapshot(grammar, options, vocabulary)
        else:
            snapshot = await self._catalog.inline_snapshot(
                grammar, question.references, options, vocabulary, question.parts
            )
        return wire.Compiled(id=question.id, snapshot=snapshot)

    async def _send(self, decoder: _Decoder, message: wire.Message) -> bool:
        """Whether the decoder is still there. One that is not is forgotten."""
        try:
            await self._socket.send_multipart([decoder.address, wire.encode(message)])
        except zmq.ZMQError:
            self._decoders.pop(decoder.address, None)
            return False
        return True
