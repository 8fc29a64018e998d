"""Gets the snapshot for a constraint. A request waits here, outside the batch, and identical misses compile once.

While the compiler is up, it says what `latest` or a label names, so a label's move holds as soon as the registry has
confirmed it. While it is down, a reference names what it last did.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from cachetools import LRUCache

from decode_service.engine.messages import KeyedSnapshot
from decode_service.grammars.disk import DiskCache
from decode_service.grammars.link import CompilerLink, RefusedError
from guiderail_shared.grammar.snapshot import Preface, SnapshotError, verify_checksum
from guiderail_shared.grammar.source import SERVED, Binding, CompileOptions, Source, Version, snapshot_key
from guiderail_shared.link import wire
from guiderail_shared.runtime.fair_semaphore import CURRENT_CALLER
from guiderail_shared.runtime.logs import REQUEST_ID
from guiderail_shared.runtime.tasks import SingleFlight
from guiderail_shared.tokens.vocabulary import Vocabulary

_RESOLVE_SECONDS = 2  # How long a slow compiler may delay a request that could go on without it.
_HASHED_AT_ONCE = 1 << 20  # Bytes, which take under a millisecond.
_KNOWN_VERSIONS = 1_024
_snapshot_key = lru_cache(256)(snapshot_key)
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


class SnapshotCache:
    """One process's snapshots in memory, in front of the decoder's store.

    `resolve` and `load` are those of the `SnapshotStore`, which may be in another process.
    """

    def __init__(
        self,
        resolve: Callable[[str], Awaitable[Version]],
        load: Callable[[str, wire.Compile], Awaitable[KeyedSnapshot]],
        fingerprint: str,
        on_lookup: Callable[[bool], None],
        memory_bytes: int,
        defaults: CompileOptions = SERVED,
    ) -> None:
        self.defaults = defaults  # The compiler pushes each registered version under these.
        self._resolve, self._load, self._on_lookup = resolve, load, on_lookup
        self._fingerprint = fingerprint
        self._memory = LRUCache[str, tuple[KeyedSnapshot, Preface]](memory_bytes, _size)

    async def get(self, constraint: Constraint) -> ResolvedGrammar:
        """Resolve a constraint's references and return its snapshot. Raises `RefusedError`."""
        grammar: Source | Version
        if isinstance(constraint.grammar, str):
            grammar = version = await self._resolve(constraint.grammar)
            references, digest = {}, version.digest
        else:
            grammar, version = constraint.grammar, None
            references = {name: await self._resolve(name) for name in grammar.references()}
            digest = grammar.digest(references)
        # The options of a relaxed tail hold a request's own texts, of any size.
        key = (snapshot_key if constraint.options.tail else _snapshot_key)(
            digest, constraint.options, self._fingerprint
        )
        if found := self._memory.get(key):
            self._on_lookup(True)
        else:
            parts = dict(constraint.parts)
            question = wire.Compile(grammar=grammar, references=references, options=constraint.options, parts=parts)
            found = self._keep(key, await self._load(key, question))
        return ResolvedGrammar(found[0], digest, version, is_json=grammar.kind == "json_schema", preface=found[1])

    def _keep(self, key: str, snapshot: KeyedSnapshot) -> tuple[KeyedSnapshot, Preface]:
        """Read a snapshot's preface, and keep both unless it only stands in for the one that was asked for."""
        found = self._memory.get(key) or (snapshot, Preface.read(snapshot.data))
        if snapshot.key == key:
            with suppress(ValueError):  # It is larger than the whole cache.
                self._memory[key] = found
        return found


def _size(found: tuple[KeyedSnapshot, Preface]) -> int:
    snapshot, preface = found
    checks = sum(len(check.snapshot) for check in preface.checks)
    return len(snapshot.data) + len(preface.shown) + len(preface.outline) + checks + 40 * len(preface.shortest or ())


class SnapshotStore(SnapshotCache):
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
        super().__init__(self.resolve, self.load, identity.vocabulary.fingerprint, on_lookup, memory_bytes, defaults)
        self._disk = disk
        self._identity = identity
        self._is_synced = False  # Whether the disk has all the changes of this connection.
        self._versions = LRUCache[str, Version](
            _KNOWN_VERSIONS
        )  # What has been read from the disk since it last changed.
        self._single_flight = SingleFlight[bytes]()
        self.link = CompilerLink(endpoint, link_key, self._make_hello, self._on_update)

    async def load(self, key: str, question: wire.Compile) -> KeyedSnapshot:
        """Get the snapshot that has this key or, while the compiler is down, a stricter one. Raises `RefusedError`."""
        if found := self._memory.get(key):
            self._on_lookup(True)
            return found[0]
        try:
            return KeyedSnapshot(key, await self._single_flight.run(key, lambda: self._fetch(key, question)))
        except RefusedError as error:
            if not isinstance(version := question.grammar, Version) or error.reason != "compiler_unavailable":
                raise
            if (stricter := await asyncio.to_thread(self._stricter_on_disk, version.digest, question.options)) is None:
                raise
            return stricter

    async def _fetch(self, key: str, question: wire.Compile) -> bytes:
        """Get a snapshot from disk or from the compiler, and cache it."""
        digest = question.grammar.digest if isinstance(question.grammar, Version) else None
        snapshot = await asyncio.to_thread(self._disk.snapshot, digest, key) if digest else None
        self._on_lookup(snapshot is not None)
        if snapshot is None:
            question = question.model_copy(update={"request_id": REQUEST_ID.get(), "caller": CURRENT_CALLER.get()})
            snapshot = (await self.link.ask(question, wire.Compiled)).snapshot
            try:
                if len(snapshot) <= _HASHED_AT_ONCE:
                    verify_checksum(snapshot)
                else:
                    await asyncio.to_thread(verify_checksum, snapshot)
            except SnapshotError as error:
                wire.drop(str(error))
                raise RefusedError("compiler_unavailable", f"the compiler's answer is unusable: {error}") from None
            if digest:
                await self._save(digest, key, snapshot)
        self._keep(key, KeyedSnapshot(key, snapshot))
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

    async def resolve(self, reference: str) -> Version:
        """Return the version that a reference names. If the compiler is down or slow, use the last one known."""
        known = await self._known_version(reference)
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
                await self._bind([binding])
        return binding.version

    async def _known_version(self, reference: str) -> Version | None:
        versions = self._versions  # If the disk changes meanwhile, what was read goes to a cache that has been dropped.
        known = versions.get(reference) or await asyncio.to_thread(self._disk.version, reference)
        if known:
            versions[reference] = known
        return known

    async def _bind(self, bindings: Sequence[Binding], is_whole: bool = False) -> list[str]:
        """Record bindings as `DiskCache.bind` does, and forget what was read of the earlier ones."""

        def bind() -> list[str]:
            try:
                return self._disk.bind(bindings, is_whole)
            finally:  # In the thread, which goes on even if its caller is cancelled.
                self._versions = LRUCache(_KNOWN_VERSIONS)

        return await asyncio.to_thread(bind)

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
            dropped = await self._bind(message.bindings, message.is_whole)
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
