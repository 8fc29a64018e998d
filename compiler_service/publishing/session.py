"""Keeps one connected decoder in step: tells it what references name, pushes it snapshots, and lists it in the roster.

Each of the three runs by itself, so that a long line of snapshots holds up no change. Whatever fails is repeated.
"""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from compiler_service.errors import GrammarError
from compiler_service.registry import roster
from compiler_service.registry.catalog import Catalog
from compiler_service.registry.errors import RegistryError
from compiler_service.registry.queries import Queries
from compiler_service.workers.pool import WorkerLostError
from guiderail_shared.grammar.source import Source, Version
from guiderail_shared.link import wire
from guiderail_shared.runtime.tasks import BackgroundTasks
from guiderail_shared.tokens.vocabulary import Vocabulary

_RETRY_SECONDS = 1
_ACK_SECONDS = 10
_ROSTER_SECONDS = 3
_ROSTER_PAUSE = 0.02  # Between two writes, which lets a burst of pushes share one.
_log = logging.getLogger(__name__)


class DecoderSession:
    """What the compiler knows of one connected decoder, and the tasks that keep that decoder up to date."""

    def __init__(self, catalog: Catalog, hello: wire.Hello, send: Callable[[wire.Message], Awaitable[None]]) -> None:
        """Set the session up from a decoder's hello. Raises `ValueError` if that has no vocabulary."""
        self.id, self.vocabulary = hello.id, Vocabulary.from_bytes(hello.vocabulary)
        self.background = BackgroundTasks()
        self._options = hello.options
        self._catalog, self._store, self._send = catalog, catalog.store, send
        self._entry = roster.RosterEntry(uuid.uuid4().hex, hello.id, hello.model, hello.revision, None, 0)
        self._head: int | None = None  # The last change, as far as this compiler has heard.
        self._acknowledged: int | None = None
        self._sent: int | None = None  # The last change whose snapshots are in `_wanted` or held.
        self._held = set(hello.held)
        self._wanted: dict[str, Version] = {}  # By digest. The last is pushed first.
        self._awaited: str | None = None  # The push that has yet to be acknowledged.
        self._changed = asyncio.Event()

    def start(self) -> None:
        for work in (self._send_changes, self._push_snapshots, self._keep_roster):
            self.background.start(work())

    async def stop(self) -> None:
        await self.background.stop()
        with suppress(SQLAlchemyError):  # The entry then expires.
            await self._store.write(partial(roster.remove, name=self._entry.connection))

    def set_head(self, head: int) -> None:
        """Record the number of the registry's last change, so that the decoder is sent what it lacks."""
        if head != self._head:
            self._head = head
            self._notify()

    async def catch_up(self, sequence: int) -> None:
        """Wait until the decoder has acknowledged this change."""
        await self._until(lambda: (self._sent or 0) >= sequence)

    def receive(self, message: wire.Ack | wire.Holding) -> None:
        """Record that the decoder has acknowledged changes, or has gained or dropped snapshots."""
        if isinstance(message, wire.Ack):
            self._acknowledged = message.sequence
        else:
            (self._held.update if message.is_held else self._held.difference_update)(message.digests)
            if self._awaited in message.digests:
                self._awaited = None
        self._notify()

    async def _send_changes(self) -> None:
        while True:
            await self._until(lambda: self._sent is None or self._sent != self._head)
            try:
                await self._send_next_changes()
            except (SQLAlchemyError, TimeoutError):
                await asyncio.sleep(_RETRY_SECONDS)

    async def _send_next_changes(self) -> None:
        """Send the bindings that have changed, wait for the acknowledgement, and queue their snapshots."""
        heard = self._head
        sequence, bindings = await self._store.read(Queries.changes, self._sent)
        if self._sent is not None and sequence < self._sent:  # The database has been restored from a backup.
            self._sent = None
            return
        if sequence == self._sent:  # What it had heard was out of date.
            self._head = sequence if self._head == heard else self._head
            return
        self._head, self._acknowledged = max(sequence, self._head or 0), None
        await self._send(wire.Changes(sequence=sequence, is_whole=self._sent is None, bindings=bindings))
        async with asyncio.timeout(_ACK_SECONDS):
            await self._until(lambda: self._acknowledged == sequence)
        for binding in bindings:
            version = binding.version
            is_old = version and self._sent is None and binding.reference == version.reference
            if version and not is_old and version.digest not in self._held:
                self._wanted.pop(version.digest, None)
                self._wanted[version.digest] = version
        self._sent = sequence
        self._notify()

    async def _push_snapshots(self) -> None:
        with suppress(GrammarError, WorkerLostError):  # A worker's first use of a vocabulary is slow, so it is now.
            await self._catalog.inline_snapshot(
                Source.of_schema({"type": "string"}), {}, self._options, self.vocabulary, {}
            )
        while True:
            await self._until(lambda: self._wanted)
            digest = next(reversed(self._wanted))
            try:
                if digest not in self._held:
                    await self._push(self._wanted[digest])
            except (SQLAlchemyError, TimeoutError, WorkerLostError):
                self._wanted = {digest: self._wanted[digest], **self._wanted}  # One that always fails blocks no other.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except (GrammarError, RegistryError) as error:  # A request for it will be told why.
                _log.warning("%s cannot be pushed to %s: %s", self._wanted[digest].reference, self.id, error)
            del self._wanted[digest]
            self._notify()

    async def _push(self, version: Version) -> None:
        snapshot = await self._catalog.registered_snapshot(version, self._options, self.vocabulary)
        self._awaited = version.digest
        await self._send(wire.Push(digest=version.digest, snapshot=snapshot))
        async with asyncio.timeout(_ACK_SECONDS):
            await self._until(lambda: self._awaited is None)

    async def _keep_roster(self) -> None:
        recorded: set[str] = set()
        while True:
            changed, held = self._changed, set(self._held)
            entry = self._entry._replace(sequence=self._sent, pending=len(self._wanted))
            try:
                await self._store.write(partial(roster.record, decoder=entry, held=held, recorded=recorded))
                recorded = held
            except SQLAlchemyError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            await asyncio.sleep(_RETRY_SECONDS if entry.pending > 10 else _ROSTER_PAUSE)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROSTER_SECONDS):
                    await changed.wait()

    def _notify(self) -> None:
        """Wake every task that waits for the session's state to change."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()
