"""Gets the snapshot for a constraint. A request waits here, outside the batch, and identical misses compile once.

While the compiler is up, it says what `latest` or a label names, so a label's move holds as soon as the registry has
confirmed it. While it is down, a reference names what it last did.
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
from guiderail_shared.grammar.snapshot import Preface, SnapshotError, verify_checksum
from guiderail_shared.grammar.source import SERVED, CompileOptions, Source, Version, snapshot_key
from guiderail_shared.link import wire
from guiderail_shared.runtime.fair_semaphore import CURRENT_CALLER
from guiderail_shared.runtime.logs import REQUEST_ID
from guiderail_shared.runtime.tasks import SingleFlight
from guiderail_shared.tokens.vocabulary import Vocabulary

_RESOLVE_SECONDS = 2  # How long a slow compiler may delay a request that could go on without it.
_log = logging.getLogger(__name__)


class Constraint(NamedTuple):
    """A grammar and the options to compile it with."""

    grammar: Source | str  # Inline, or a reference such as `ticket/3`.
    options: CompileOptions
    parts: tuple[KeyedSnapshot, ...] = ()  # What a frame joins.


class ResolvedGrammar(NamedTuple):
    """A constraint's snapshot, with what the front end needs to know of it. An inline one has no `version`."""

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
    """Looks for snapshots in memory, then on disk, then asks the compiler. Only registered versions go to disk."""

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
        self._is_synced = False  # Whether the disk has all the changes of this connection.
        self._single_flight = SingleFlight[bytes]()
        self.link = CompilerLink(endpoint, link_key, self._make_hello, self._on_update)

    async def get(self, constraint: Constraint) -> ResolvedGrammar:
        """Resolve a constraint's references and return its snapshot. Raises `RefusedError`."""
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
                snapshot = await self._single_flight.run(key, lambda: self._fetch(key, question))
            except RefusedError as error:
                if version is None or error.reason != "compiler_unavailable":
                    raise
                if (stricter := await asyncio.to_thread(self._stricter_on_disk, digest, constraint.options)) is None:
                    raise
                key, snapshot = stricter
        else:
            self._on_lookup(True)
        return ResolvedGrammar(
            snapshot=KeyedSnapshot(key, snapshot),
            digest=digest,
            version=version,
            is_json=question.grammar.kind == "json_schema",
            preface=Preface.read(snapshot),
        )

    async def _fetch(self, key: str, question: wire.Compile) -> bytes:
        """Get a snapshot from disk or from the compiler, and cache it."""
        digest = question.grammar.digest if isinstance(question.grammar, Version) else None
        snapshot = await asyncio.to_thread(self._disk.snapshot, digest, key) if digest else None
        self._on_lookup(snapshot is not None)
        if snapshot is None:
            question = question.model_copy(update={"request_id": REQUEST_ID.get(), "caller": CURRENT_CALLER.get()})
            snapshot = (await self.link.ask(question, wire.Compiled)).snapshot
            try:
                await asyncio.to_thread(verify_checksum, snapshot)
            except SnapshotError as error:
                wire.drop(str(error))
                raise RefusedError("compiler_unavailable", f"the compiler's answer is unusable: {error}") from None
            if digest:
                await self._save(digest, key, snapshot)
        with suppress(ValueError):  # It is larger than the whole cache.
            self._memory[key] = snapshot
        return snapshot

    def _stricter_on_disk(self, digest: str, options: CompileOptions) -> KeyedSnapshot | None:
        """Find a snapshot whose layout and key order these options allow, such as one from before an upgrade.

        It stands in for the one that was asked for while the compiler is down. Blocks.
        """
        layouts = (options.whitespace, "spaced") if options.whitespace == "flexible" else (options.whitespace,)
        for is_served, whitespace, key_order in product((True, False), layouts, (options.key_order, "declared")):
            other = {"is_served": is_served, "whitespace": whitespace, "key_order": key_order}
            key = snapshot_key(digest, options.model_copy(update=other), self._fingerprint)
            if snapshot := self._disk.snapshot(digest, key):
                return KeyedSnapshot(key, snapshot)
        return None

    async def _resolve(self, reference: str) -> Version:
        """Return the version that a reference names. If the compiler is down or slow, use the last one known."""
        known = await asyncio.to_thread(self._disk.version, reference)
        if known and (not self.link.up.is_set() or (self._is_synced and known.reference == reference)):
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

    async def _make_hello(self) -> wire.Hello:
        self._is_synced = False  # This compiler may have another database.
        name, model, revision, vocabulary = self._identity
        held = await asyncio.to_thread(self._disk.held_digests, self._default_key)
        return wire.Hello(
            id=name, model=model, revision=revision, vocabulary=vocabulary.to_bytes(), held=held, options=self.defaults
        )

    async def _on_update(self, message: wire.Changes | wire.Push) -> None:
        """Store a pushed snapshot, or store and acknowledge the registry's changes."""
        if isinstance(message, wire.Push):
            await self._save(message.digest, self._default_key(message.digest), message.snapshot)
            return
        try:
            dropped = await asyncio.to_thread(self._disk.bind, message.bindings, message.is_whole)
        except sqlite3.Error as error:
            self._is_synced = False  # The compiler repeats what is not acknowledged.
            _log.warning("could not keep the registry's changes on disk: %s", error)
            return
        self._is_synced = True
        if dropped:
            await self.link.tell(wire.Holding(digests=dropped, is_held=False))
        await self.link.tell(wire.Ack(sequence=message.sequence))

    async def _save(self, digest: str, key: str, snapshot: bytes) -> None:
        """Write a snapshot to disk. If it has the default options, tell the compiler whether it is held."""
        is_held = await asyncio.to_thread(self._disk.put_snapshot, digest, key, snapshot)
        if key == self._default_key(digest):
            await self.link.tell(wire.Holding(digests=[digest], is_held=is_held))

    def _default_key(self, digest: str) -> str:
        return snapshot_key(digest, self.defaults, self._fingerprint)
