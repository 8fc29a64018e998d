"""From a constraint to its snapshot. A request waits here, outside the batch, and identical misses compile once.

While the compiler is up, it says what a reference names, so `latest` is right as soon as a registration returns. While
it is down, a reference names what it last did.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache

from decode_service.engine.messages import Plan
from decode_service.grammars.disk import Disk
from decode_service.grammars.link import Link, RefusedError
from shared import wire
from shared.plan import Options, Source, Version, plan_key
from shared.snapshot import Preface
from shared.tasks import SingleFlight
from shared.vocabulary import Vocabulary

_RESOLVE_SECONDS = 2  # How long a slow compiler may delay a request that could go on without it.


class Constraint(NamedTuple):
    grammar: Source | str  # Inline, or a reference such as `ticket/3`.
    options: Options
    parts: tuple[Plan, ...] = ()  # What a frame joins.


class Enforced(NamedTuple):
    plan: Plan
    digest: str
    version: Version | None
    is_json: bool
    preface: Preface


class Plans:
    def __init__(
        self,
        endpoint: str,
        disk: Disk,
        vocabulary: Vocabulary,
        model: str,
        revision: str,
        on_lookup: Callable[[bool], None],
        memory_bytes: int,
    ) -> None:
        self._disk = disk
        self._fingerprint = vocabulary.fingerprint
        self._introduction = wire.Hello(model=model, revision=revision, vocabulary=vocabulary.to_bytes(), held=[])
        self._on_lookup = on_lookup
        self._memory: LRUCache[str, bytes] = LRUCache(memory_bytes, len)
        self._confirmed: LRUCache[str, Version] = LRUCache(50_000)  # What the compiler has said on this connection.
        self._flights = SingleFlight[bytes]()
        self.link = Link(endpoint, self._hello, self._take)

    async def get(self, constraint: Constraint) -> Enforced:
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
        key = plan_key(digest, constraint.options, self._fingerprint)
        snapshot = self._memory.get(key)
        if snapshot is None:
            snapshot = await self._flights.run(key, lambda: self._fetch(key, question))
        else:
            self._on_lookup(True)
        return Enforced(
            Plan(key, snapshot), digest, version, question.grammar.kind == "json_schema", Preface.read(snapshot)
        )

    async def _fetch(self, key: str, question: wire.Compile) -> bytes:
        is_registered = isinstance(question.grammar, Version)
        snapshot = await asyncio.to_thread(self._disk.snapshot, key) if is_registered else None
        self._on_lookup(snapshot is not None)
        if snapshot is None:
            snapshot = (await self.link.ask(question, wire.Compiled)).snapshot
            if is_registered:
                await asyncio.to_thread(self._disk.put_snapshot, key, snapshot)
        with suppress(ValueError):  # It is larger than the whole cache.
            self._memory[key] = snapshot
        return snapshot

    async def _resolve(self, reference: str) -> Version:
        known = self._confirmed.get(reference) or await asyncio.to_thread(self._disk.version, reference)
        is_settled = reference in self._confirmed and not reference.endswith("/latest")
        if known and (is_settled or not self.link.up.is_set()):
            return known
        try:
            async with asyncio.timeout(_RESOLVE_SECONDS if known else None):
                version = (await self.link.ask(wire.Resolve(reference=reference), wire.Resolved)).version
        except (TimeoutError, RefusedError) as error:
            if known and (isinstance(error, TimeoutError) or error.reason == "compiler_unavailable"):
                return known
            raise
        await self._learn(version, reference)
        return version

    async def _learn(self, version: Version, reference: str) -> None:
        for name in {reference, version.reference}:
            before = self._confirmed.get(name)
            if before is None or before.sequence < version.sequence:  # A push may be overtaken by an answer.
                self._confirmed[name] = version
                await asyncio.to_thread(self._disk.put_version, name, version)

    async def _hello(self) -> wire.Hello:
        self._confirmed.clear()  # This compiler may have another database.
        return self._introduction.model_copy(update={"held": await asyncio.to_thread(self._disk.plan_keys)})

    async def _take(self, push: wire.Push) -> None:
        if push.snapshot is not None:
            key = plan_key(push.version.digest, Options(), self._fingerprint)
            await asyncio.to_thread(self._disk.put_snapshot, key, push.snapshot)
        await self._learn(push.version, f"{push.version.subject}/latest")
