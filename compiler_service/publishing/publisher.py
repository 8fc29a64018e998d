"""The compiler's end of the link: welcomes decoders, passes the registry's changes on, and answers their misses.

All that it knows of a decoder comes from that connection's hello, so either side may restart at any time.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from weakref import WeakValueDictionary

import zmq
import zmq.asyncio
from sqlalchemy.exc import SQLAlchemyError
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils.monitor import parse_monitor_message

from compiler_service.errors import GrammarError
from compiler_service.publishing.session import DecoderSession
from compiler_service.registry.catalog import Catalog
from compiler_service.registry.database import cause_of
from compiler_service.registry.errors import RegistryError
from compiler_service.registry.queries import Queries
from compiler_service.workers.pool import WorkerLostError
from guiderail_shared.grammar.source import Version, escape_surrogates
from guiderail_shared.link import sockets, wire
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.fair_semaphore import CURRENT_CALLER
from guiderail_shared.runtime.logs import REQUEST_ID
from guiderail_shared.runtime.tasks import BackgroundTasks
from guiderail_shared.tokens.vocabulary import Vocabulary

_POLL_SECONDS = 0.05  # How often to look in the database, where another compiler may write.
_WELCOME_SECONDS = 1
_CATCH_UP_SECONDS = 0.5  # How long a change waits for this compiler's decoders to have heard of it.
_LARGEST_SNAPSHOT = wire.MAX_FRAME - 1024
_log = logging.getLogger(__name__)


class Publisher:
    """Owns the link's socket, and a `DecoderSession` for each connected decoder. It runs from when it is made."""

    def __init__(self, catalog: Catalog, endpoint: str, key: str | None) -> None:
        self._catalog = catalog
        self._sessions: dict[bytes, DecoderSession] = {}
        self._answers = WeakValueDictionary[tuple[bytes, int], asyncio.Task[None]]()
        self._background = BackgroundTasks()
        self._context, curve = zmq.asyncio.Context(), sockets.Curve.of(key)
        self._authenticator = AsyncioAuthenticator(self._context)
        if curve:
            is_ours = SimpleNamespace(callback=lambda _domain, public: public == curve.decoder.public)
            self._authenticator.configure_curve_callback(credentials_provider=is_ours)
            self._authenticator.start()
        self._socket = sockets.open_socket(zmq.ROUTER, curve, self._context)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | sockets.REFUSED)
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self._close()
            raise StartupError(f"cannot bind the link to {endpoint}: {error.strerror}") from None
        catalog.store.listeners.append(self._announce)
        for work in (self._listen, self._poll, self._send_heartbeats, self._log_disconnects):
            self._background.start(work())

    async def settle(self) -> None:
        """Wait until no decoder's question is open."""
        while answers := [answer for answer in self._answers.values() if not answer.done()]:
            await asyncio.wait(answers)
            await asyncio.sleep(_POLL_SECONDS)  # The answer has yet to leave, and its request may ask once more.

    async def stop(self) -> None:
        await self._background.stop()
        await asyncio.gather(*(session.stop() for session in self._sessions.values()))
        self._close()

    def _close(self) -> None:
        self._authenticator.stop()
        sockets.close(self._socket, self._monitor)
        self._context.destroy(linger=0)

    async def _announce(self, sequence: int) -> None:
        """Tell every session of a change made here, and wait briefly for their decoders to acknowledge it."""
        sessions = list(self._sessions.values())
        for session in sessions:
            session.set_head(sequence)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                for session in sessions:
                    await session.catch_up(sequence)

    async def _poll(self) -> None:
        """Watch the database for the changes that other compilers make."""
        was_failing = False
        while True:
            await asyncio.sleep(_WELCOME_SECONDS if was_failing else _POLL_SECONDS)
            if not self._sessions:
                continue
            try:
                head, was_failing = await self._catalog.store.read(Queries.sequence), False
            except SQLAlchemyError as error:
                if not was_failing:
                    _log.error("the database failed: %s", cause_of(error))
                was_failing = True
                continue
            for session in self._sessions.values():
                session.set_head(head)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(_WELCOME_SECONDS)
            for address in list(self._sessions):
                await self._send(address, wire.Welcome())

    async def _log_disconnects(self) -> None:
        while True:
            if parse_monitor_message(await self._monitor.recv_multipart())["event"] & sockets.REFUSED:
                _log.warning("refused a connection to the link: it has another --link-key, or is no decoder")
            else:
                _log.warning("a connection to the link has ended: its peer left, or sent a frame that ZeroMQ dropped")

    async def _listen(self) -> None:
        while True:
            address, *frames = await self._socket.recv_multipart()
            match wire.decode(frames), self._sessions.get(address):
                case None, _:
                    pass
                case wire.Hello() as hello, _:
                    await self._welcome(address, hello)
                case wire.Ack() | wire.Holding() as note, DecoderSession() as session:
                    session.receive(note)
                case wire.Resolve() | wire.Compile() as question, DecoderSession() as session:
                    answering = self._answer(address, question, session.vocabulary)
                    self._answers[address, question.id] = session.background.start(answering)
                case wire.Cancel(id=number), _:
                    if answer := self._answers.get((address, number)):
                        answer.cancel()
                case other, _:
                    wire.drop(f"'{other.type}' was not expected")

    async def _welcome(self, address: bytes, hello: wire.Hello) -> None:
        """Start a session for a decoder that has said hello, in place of any that its connection had."""
        try:
            if hello.protocol != wire.PROTOCOL:
                raise ValueError(f"a decoder speaks protocol {hello.protocol}, not {wire.PROTOCOL}")
            session = DecoderSession(self._catalog, hello, partial(self._send, address))
        except (ValueError, TypeError) as error:
            wire.drop(str(error))
            return
        self._forget(address)
        self._sessions[address] = session
        session.start()
        _log.info("decoder %s has connected, with %s", hello.id, hello.model)
        await self._send(address, wire.Welcome())

    def _forget(self, address: bytes) -> None:
        if session := self._sessions.pop(address, None):
            _log.info("decoder %s has left", session.id)
            self._background.start(session.stop())

    async def _answer(self, address: bytes, question: wire.Resolve | wire.Compile, vocabulary: Vocabulary) -> None:
        """Send a decoder what it asked for, or a refusal that says why not."""
        reason: wire.Reason = "compiler_unavailable"
        try:
            await self._send(address, await self._reply_to(question, vocabulary))
            return
        except GrammarError as error:
            reason, message = "invalid_grammar", str(error)
        except RegistryError as error:
            reason, message = "grammar_not_found", f"the registry says: {error}"
        except WorkerLostError as error:
            _log.error("%s", error)
            message = str(error)
        except SQLAlchemyError:
            message = "this grammar is new here, and the registry's database does not answer"
        except Exception:
            _log.exception("a decoder's question could not be answered")
            message = "the compiler failed"
        await self._send(address, wire.Refusal(id=question.id, reason=reason, message=escape_surrogates(message)))

    async def _reply_to(self, question: wire.Resolve | wire.Compile, vocabulary: Vocabulary) -> wire.Message:
        if isinstance(question, wire.Resolve):
            return wire.Resolved(id=question.id, binding=await self._catalog.resolve(question.reference))
        REQUEST_ID.set(question.request_id)
        CURRENT_CALLER.set(question.caller)
        grammar, options = question.grammar, question.options
        if isinstance(grammar, Version):
            snapshot = await self._catalog.registered_snapshot(grammar, options, vocabulary)
        else:
            snapshot = await self._catalog.inline_snapshot(
                grammar, question.references, options, vocabulary, question.parts
            )
        return wire.Compiled(id=question.id, snapshot=snapshot)

    async def _send(self, address: bytes, message: wire.Message) -> None:
        """Send a message to a decoder, and drop its session if it has gone."""
        if isinstance(message, wire.Compiled | wire.Push) and len(message.snapshot) > _LARGEST_SNAPSHOT:
            raise GrammarError(f"the grammar is past the limit of {wire.MAX_FRAME >> 20} MiB in a snapshot")
        try:
            await self._socket.send_multipart([address, wire.encode(message)])
        except zmq.ZMQError:
            self._forget(address)
