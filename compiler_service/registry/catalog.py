"""Registers versions and produces snapshots, for the HTTP API and the publisher alike.

A version is stored only once it has compiled. Stored snapshots are a cache: a missing or damaged one is rebuilt.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from compiler_service import warming
from compiler_service.errors import GrammarError
from compiler_service.registry.store import NotFoundError, Store
from compiler_service.workers import Job, Workers
from shared.plan import REGISTRY_SCHEME, Options, Source, Version, plan_key
from shared.snapshot import SnapshotError, check_seal
from shared.tasks import SingleFlight
from shared.vocabulary import Vocabulary

MAX_ID = 2**31 - 1


def parse_id(text: str) -> int | None:
    """A version number or schema id, if the text is one."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 11 and 0 < int(text) <= MAX_ID else None


class Catalog:
    def __init__(self, store: Store, workers: Workers) -> None:
        self.store = store
        self.listeners: list[Callable[[], None]] = []  # Told of each registration.
        self._workers = workers
        self._flights = SingleFlight[bytes]()

    async def register(self, subject: str, source: Source) -> tuple[Version, dict[str, Any] | None]:
        """The version, and its width report."""
        names = source.references()
        if moving := [name for name in names if name.endswith("/latest")]:
            raise GrammarError(f"a version never changes, so it cannot refer to {REGISTRY_SCHEME}{moving[0]}")
        references = {name: await self.resolve(name) for name in names}
        digest = source.digest(references)
        key = plan_key(digest, Options(), "")
        snapshot, report = await self._workers.run(
            replace(await self._job(source, references, Options()), with_report=True)
        )
        version = await asyncio.to_thread(self.store.add_version, subject, source, digest)
        for listener in self.listeners:
            listener()
        await asyncio.to_thread(self.store.put_snapshot, key, digest, snapshot)
        return version, report

    async def resolve(self, reference: str) -> Version:
        subject, _, selector = reference.rpartition("/")
        number = parse_id(selector)
        if not subject or (number is None and selector != "latest"):
            raise GrammarError(f"the reference '{reference}' is neither SUBJECT/NUMBER nor SUBJECT/latest")
        return await asyncio.to_thread(self.store.version, subject, number)

    async def registered_snapshot(self, version: Version, options: Options, vocabulary: Vocabulary) -> bytes:
        key = plan_key(version.digest, options, vocabulary.fingerprint)

        async def produce() -> bytes:
            if snapshot := await self._stored(key):
                return snapshot
            source = await self._source(version)
            job = await self._job(source, {name: await self.resolve(name) for name in source.references()}, options)
            compiled = await self._stored(plan_key(version.digest, options, ""))
            job = replace(job, compiled=compiled, vocabulary=vocabulary.to_bytes(), warm_masks=warming.DEEP)
            snapshot, _ = await self._workers.run(job)
            await asyncio.to_thread(self.store.put_snapshot, key, version.digest, snapshot)
            return snapshot

        return await self._flights.run(key, produce)

    async def inline_snapshot(
        self,
        source: Source,
        references: Mapping[str, Version],
        options: Options,
        vocabulary: Vocabulary,
        parts: dict[str, bytes],
    ) -> bytes:
        async def produce() -> bytes:
            job = await self._job(source, references, options)
            job = replace(job, vocabulary=vocabulary.to_bytes(), warm_masks=warming.LIGHT, parts=parts)
            return (await self._workers.run(job)).snapshot

        return await self._flights.run(plan_key(source.digest(references), options, vocabulary.fingerprint), produce)

    async def _job(self, source: Source, references: Mapping[str, Version], options: Options) -> Job:
        """A job that holds every schema which the source refers to, directly or not."""
        texts: dict[str, str] = {}
        pending = dict(references)
        while pending:
            name, version = pending.popitem()
            if version.kind != "json_schema":
                raise GrammarError(f"{REGISTRY_SCHEME}{name} is not a JSON Schema, so it cannot be part of one")
            inner = await self._source(version)
            texts[REGISTRY_SCHEME + name] = inner.text
            for further in inner.references():
                if REGISTRY_SCHEME + further not in texts:
                    pending[further] = await self.resolve(further)
        return Job(source, options, texts)

    async def _source(self, version: Version) -> Source:
        try:
            return (await asyncio.to_thread(self.store.schema, version.digest)).source
        except NotFoundError:
            raise NotFoundError("version", version.reference) from None

    async def _stored(self, key: str) -> bytes | None:
        snapshot = await asyncio.to_thread(self.store.snapshot, key)
        try:
            check_seal(snapshot or b"")
        except SnapshotError:
            return None
        return snapshot
