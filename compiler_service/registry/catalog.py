"""Finds what a reference names and produces its snapshot, for the HTTP API and the publisher alike.

Stored snapshots are a cache: a missing or damaged one is rebuilt from its source.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urldefrag, urljoin

from compiler_service.compile import warming
from compiler_service.compile.jobs import CompileJob
from compiler_service.errors import GrammarError
from compiler_service.frontends.json_schema.document import base_uri
from compiler_service.registry.change import Content
from compiler_service.registry.names import selector_of, subject_of
from compiler_service.registry.queries import Queries, SchemaReference
from compiler_service.registry.store import Store
from compiler_service.workers.pool import WorkerPool
from guiderail_shared.grammar.snapshot import SnapshotError, verify_checksum
from guiderail_shared.grammar.source import REGISTRY_SCHEME, Binding, CompileOptions, Source, Version, snapshot_key
from guiderail_shared.runtime.tasks import SingleFlight
from guiderail_shared.tokens.vocabulary import Vocabulary


class Catalog:
    """Looks versions up in the store, and compiles in the pool. Concurrent calls for one snapshot share a compile."""

    def __init__(self, store: Store, pool: WorkerPool) -> None:
        self.store = store
        self.pool = pool
        self._flights = SingleFlight[bytes]()

    async def resolve(self, reference: str) -> Binding:
        """Find the version that `SUBJECT/NUMBER`, `SUBJECT/latest` or `SUBJECT/LABEL` names."""
        subject, _, selector = reference.rpartition("/")
        if not subject:
            raise GrammarError(f"the reference '{reference}' is not SUBJECT/NUMBER, SUBJECT/latest or SUBJECT/LABEL")
        return await self.store.read(Queries.binding, subject_of(subject), selector_of(selector))

    async def content(self, version: Version) -> Content:
        stored = await self.store.read(Queries.schema, version.digest)
        return Content(stored.source, stored.references)

    async def job(self, content: Content, options: CompileOptions) -> CompileJob:
        """Make a compile job that holds every schema which the content refers to, directly or not."""
        texts = await self.store.read(_documents, content) if content.references else {}
        return CompileJob(content.source, options, texts)

    async def registered_snapshot(self, version: Version, options: CompileOptions, vocabulary: Vocabulary) -> bytes:
        """Return a version's snapshot for this vocabulary. If the database has none, compile and store it."""
        key = snapshot_key(version.digest, options, vocabulary.fingerprint)

        async def produce() -> bytes:
            if snapshot := await self._stored(key):
                return snapshot
            job = await self.job(await self.content(version), options)
            compiled = await self._stored(snapshot_key(version.digest, options, ""))
            job = replace(job, compiled=compiled, vocabulary=vocabulary.to_bytes(), warm_masks=warming.DEEP)
            snapshot, _ = await self.pool.run(job)
            await self.store.put_snapshot(key, version.digest, snapshot)
            return snapshot

        return await self._flights.run(key, produce)

    async def inline_snapshot(
        self,
        source: Source,
        references: Mapping[str, Version],
        options: CompileOptions,
        vocabulary: Vocabulary,
        parts: dict[str, bytes],
    ) -> bytes:
        """Compile a grammar that came with a request. Its snapshot is not stored."""

        async def produce() -> bytes:
            resolved = [SchemaReference(REGISTRY_SCHEME + name, target, False) for name, target in references.items()]
            job = await self.job(Content(source, resolved), options)
            job = replace(job, vocabulary=vocabulary.to_bytes(), warm_masks=warming.LIGHT, parts=parts)
            return (await self.pool.run(job)).snapshot

        key = snapshot_key(source.digest(references), options, vocabulary.fingerprint)
        return await self._flights.run(f"inline {key}", produce)

    async def _stored(self, key: str) -> bytes | None:
        """Return a stored snapshot, or None if it is missing or damaged."""
        snapshot = await self.store.read(Queries.snapshot, key)
        try:
            verify_checksum(snapshot or b"")
        except SnapshotError:
            return None
        return snapshot


def _documents(queries: Queries, content: Content) -> dict[str, str]:
    """Collect the text of every schema that the content refers to, by the URI under which the compiler looks."""
    pending = _with_base_uri("", content.source, content.references)
    texts: dict[str, str] = {}
    found: dict[str, Version] = {}
    while pending:
        base, (uri, target, is_declared) = pending.pop()
        if target.kind != "json_schema":
            raise GrammarError(f"{target.reference} is not a JSON Schema, so it cannot be part of one")
        if is_declared:
            with suppress(ValueError):  # The compiler says what is wrong with a URI, and where.
                uri = urldefrag(urljoin(base, uri)).url
        if not uri:
            raise GrammarError(f"the reference to {target.reference} must be named as another document")
        if found.setdefault(uri, target).digest != target.digest:
            raise GrammarError(f"'{uri}' names both {found[uri].reference} and {target.reference}; rename one")
        if uri not in texts:
            stored = queries.schema(target.digest)
            texts[uri] = stored.source.text
            pending += _with_base_uri(uri, stored.source, stored.references)
    return texts


def _with_base_uri(
    uri: str, source: Source, references: Sequence[SchemaReference]
) -> list[tuple[str, SchemaReference]]:
    base = base_uri(uri, json.loads(source.text)) if references else ""
    return [(base, reference) for reference in references]
