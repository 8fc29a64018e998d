"""From a constraint to its snapshot. A request waits here, outside the batch, and identical misses compile once.

While the compiler is up, it says what `latest` or a label names, so a move holds as soon as it returns. While it is
down, a reference names what it last did.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from cachetools import LRUCache

from decode_service.engine.messages import KeyedSnapshot
from decode_service.grammars.disk import DiskCache
from decode_service.grammars.link import CompilerLink, RefusedError
from guiderail_shared.grammar.snapshot import Preface, SnapshotError, check_seal
from guiderail_shared.grammar.source import SERVED, CompileOptions, Source, Version, snapshot_key
from guiderail_shared.link import wire
from guiderail_shared.runtime.fair_semaphore import CURRENT_CALLER
from guiderail_shared.runtime.logs import REQUEST_ID
from guiderail_shared.runtime.tasks import SingleFlight
from guiderail_shared.tokens.vocabulary import Vocabulary

_RESOLVE_SECONDS = 2  # How long a slow compiler may delay a request that could go on without it.
_log = logging.getLogger(__name__)


class Constraint(NamedTuple):
    grammar: Source | str  # Inline, or a reference such as `ticket/3`.
    options: CompileOptions
    parts: tuple[KeyedSnapshot, ...] = ()  # What a frame joins.


class ResolvedGrammar(NamedTuple):
    snapshot: KeyedSnapshot
    digest: str
    version: Version | None
    is_json: bool
    preface: Preface


class DecoderIdentity(NamedTuple):
    """What the registry is told of this decoder."""

    id: str
    model: str
    revision: str
    vocabulary: Vocabulary


class SnapshotStore:
    def __init__(
        self,
        endpoint: str,
        link_key: str | None,
        disk: DiskCache,
        identity: DecoderIdentity,
        on_lookup: Callable[[bool], None],
        memory_bytes: int,
        defaults: CompileOptions = SERVED,
    ) -> None:
        self.defaults = defaults  # The compiler pushes each registered version under these.
        self._disk = disk
        self._identity = identity
        self._fingerprint = identity.vocabulary.fingerprint
        self._on_lookup = on_lookup
        self._memory: LRUCache[str, bytes] = LRUCache(memory_bytes, len)
        self._is_in_step = False  # Whether the disk has all the changes of this connection.
        self._flights = SingleFlight[bytes]()
        self.link = CompilerLink(endpoint, link_key, self._hello, self._take)

    async def get(self, constraint: Constraint) -> ResolvedGrammar:
        """Raises `RefusedError`."""
        if isinstance(constraint.grammar, str):
            version = await self._resolve(constraint.grammar)
            question = wire.Compile(grammar=version, options=constraint.options)
            digest = version.digest
        else:
            version, source = None, constraint.grammar
            references = {name: await self._resolve(name) for name in source.references()}
            parts = dict(constraint.parts)
            question = wire.Compile(grammar=source, references=references, options=constraint.options, parts=parts)
            digest = source.digest(references)
        key = snapshot_key(digest, constraint.options, self._fingerprint)
        snapshot = self._memory.get(key)
        if snapshot is None:
            try:
                snapshot = await self._flights.run(key, lambda: self._fetch(key, question))
            except RefusedError as error:
                if version is None or error.reason != "compiler_unavailable":
                    raise
                if (kept := await asyncio.to_thread(self._narrower, digest, constraint.options)) is None:
                    raise
                key, snapshot = kept
        else:
            self._on_lookup(True)
        return ResolvedGrammar(
            KeyedSnapshot(key, snapshot),
            digest,
            version,
            question.grammar.kind == "json_schema",
            Preface.read(snapshot),
        )

    async def _fetch(self, key: str, question: wire.Compile) -> bytes:
        digest = question.grammar.digest if isinstance(question.grammar, Version) else None
        snapshot = await asyncio.to_thread(self._disk.snapshot, digest, key) if digest else None
        self._on_lookup(snapshot is not None)
        if snapshot is None:
            question = question.model_copy(update={"request_id": REQUEST_ID.get(), "caller": CURRENT_CALLER.get()})
            snapshot = (await self.link.ask(question, wire.Compiled)).snapshot
            try:
                await asyncio.to_thread(check_seal, snapshot)
            except SnapshotError as error:
                wire.drop(str(error))
                raise RefusedError("compiler_unavailable", f"the compiler's answer is unusable: {error}") from None
            if digest:
                await self._keep(digest, key, snapshot)
        with suppress(ValueError):  # It is larger than the whole cache.
            self._memory[key] = snapshot
        return snapshot

    def _narrower(self, digest: str, options: CompileOptions) -> KeyedSnapshot | None:
        """A snapshot on disk whose layout and key order these options allow, as one from before an upgrade. Blocks."""
        layouts = (options.whitespace, "spaced") if options.whitespace == "flexible" else (options.whitespace,)
        for is_served, whitespace, key_order in product((True, False), layouts, (options.key_order, "declared")):
            other = {"is_served": is_served, "whitespace": whitespace, "key_order": key_order}
            key = snapshot_key(digest, options.model_copy(update=other), self._fingerprint)
            if snapshot := self._disk.snapshot(digest, key):
                return KeyedSnapshot(key, snapshot)
        return None

    async def _resolve(self, reference: str) -> Version:
        known = await asyncio.to_thread(self._disk.version, reference)
        if known and (not self.link.up.is_set() or (self._is_in_step and known.reference == reference)):
            return known
        try:
            async with asyncio.timeout(_RESOLVE_SECONDS if known else None):
                binding = (await self.link.ask(wire.Resolve(reference=reference), wire.Resolved)).binding
        except (TimeoutError, RefusedError) as error:
            if known and (isinstance(error, TimeoutError) or error.reason == "compiler_unavailable"):
                return known
            raise
        assert binding.version is not None
        if binding.version != known:
            with suppress(sqlite3.Error):  # The change itself follows, and its failure is logged.
                await asyncio.to_thread(self._disk.bind, [binding])
        return binding.version

    async def _hello(self) -> wire.Hello:
        self._is_in_step = False  # This compiler may have another database.
        name, model, revision, vocabulary = self._identity
        held = await asyncio.to_thread(self._disk.held, self._default_key)
        return wire.Hello(
            id=name, model=model, revision=revision, vocabulary=vocabulary.to_bytes(), held=held, options=self.defaults
        )

    async def _take(self, message: wire.Changes | wire.Push) -> None:
        if isinstance(message, wire.Push):
            await self._keep(message.digest, self._default_key(message.digest), message.snapshot)
            return
        try:
            dropped = await asyncio.to_thread(self._disk.bind, message.bindings, message.is_whole)
        except sqlite3.Error as error:
            self._is_in_step = False  # The compiler repeats what is not acknowledged.
            _log.warning("could not keep the registry's changes on disk: %s", error)
            return
        self._is_in_step = True
        if dropped:
            await self.link.tell(wire.Holding(digests=dropped, is_held=False))
        await self.link.tell(wire.Ack(sequence=message.sequence))

    async def _keep(self, digest: str, key: str, snapshot: bytes) -> None:
        is_held = await asyncio.to_thread(self._disk.put_snapshot, digest, key, snapshot)
        if key == self._default_key(digest):
            await self.link.tell(wire.Holding(digests=[digest], is_held=is_held))

    def _default_key(self, digest: str) -> str:
        return snapshot_key(digest, self.defaults, self._fingerprint)
