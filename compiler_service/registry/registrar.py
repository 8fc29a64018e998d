"""Decides whether content may become a version: it must compile, keep to the width budget, and be compatible."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, StrictInt

from compiler_service.analysis.compatibility import Verdict, compare
from compiler_service.compile.jobs import CompileJob
from compiler_service.errors import GrammarError
from compiler_service.registry.budget import Budget
from compiler_service.registry.catalog import Catalog
from compiler_service.registry.change import Change, ConcurrentChangeError, Content
from compiler_service.registry.errors import Code, RegistryError
from compiler_service.registry.names import parse_id
from compiler_service.registry.queries import Queries, SchemaReference
from guiderail_shared.grammar.source import (
    REGISTRY_SCHEME,
    CompileOptions,
    Source,
    Version,
)

_log = logging.getLogger(__name__)


class Reference(BaseModel):
    name: str = Field(min_length=1, max_length=2_000, pattern=r"^[^\x00-\x1f]*$")
    subject: str
    version: StrictInt


class Assessment(NamedTuple):
    """What a compatibility check found: conflicts, and doubts where a comparison could not be decided."""

    conflicts: list[str]
    witnesses: list[dict[str, Any]]  # One for each conflict.
    doubts: list[str]


class IncompatibleError(RegistryError):
    """New content breaks the subject's compatibility level. `witnesses` hold texts that show it."""

    def __init__(self, level: str, assessment: Assessment) -> None:
        super().__init__(Code.INCOMPATIBLE, f"the schema is not {level} compatible: {'; '.join(assessment.conflicts)}")
        self.witnesses = assessment.witnesses


class Registrar:
    """Takes a source through the checks that make it a version."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._store, self._pool = catalog.store, catalog.pool

    async def resolve_references(
        self, source: Source, declared: Sequence[Reference], *, is_fixed: bool = True
    ) -> Content:
        """Find the version behind each of a source's references, both the declared ones and its `registry:` URIs.

        If the content `is_fixed`, such a URI must give a number, and may not follow `latest` or a label.
        """
        if declared and source.kind != "json_schema":
            raise GrammarError("only a JSON Schema can have references")
        names = {one.name: f"{one.subject}/{one.version}" for one in declared}
        if len(names) < len(declared):
            raise GrammarError("two references have the same name")
        resolved = [SchemaReference(name, await self._target(reference), True) for name, reference in names.items()]
        for reference in source.references():
            if (name := REGISTRY_SCHEME + reference) not in names:
                if is_fixed and not parse_id(reference.rpartition("/")[2]):
                    raise GrammarError(f"a version never changes, so it must refer to a numbered version, not {name}")
                resolved.append(SchemaReference(name, await self._target(reference), False))
        return Content(source, resolved)

    async def register(self, subject: str, content: Content) -> tuple[Version, list[str]]:
        """Check content and add it to a subject, unless the subject has it already.

        Return its version, and what could not be decided about its compatibility.
        """
        if existing := await self._store.read(Queries.with_content, subject, content.digest):
            return existing, []
        job = await self._catalog.job(content, CompileOptions())
        snapshot, report = await self._pool.run(replace(job, with_report=True))
        assert report is not None
        budget = await self._store.read(Queries.setting, subject, "budget")
        if excesses := Budget.model_validate_json(budget or "{}").excesses(report):
            raise RegistryError(Code.TOO_LARGE, f"the schema is too wide for '{subject}': {'; '.join(excesses)}")
        while True:  # It goes round again only when another registration has succeeded.
            level, previous = await self._store.read(Queries.baseline, subject)
            assessment = await self.assess(job, level, previous)
            if assessment.conflicts:
                raise IncompatibleError(level, assessment)
            with suppress(ConcurrentChangeError):
                version = await self._store.change(
                    Change.add_version, subject, content, report, (level, previous), snapshot
                )
                break
        _log.info("registered %s", version.reference)
        for doubt in assessment.doubts:
            _log.warning("%s: %s", version.reference, doubt)
        return version, assessment.doubts

    async def assess(self, job: CompileJob, level: str, previous: Sequence[Version]) -> Assessment:
        """Compare a new grammar with previous versions, as the level asks. Stop at the first with a conflict."""
        found = Assessment([], [], [])
        for earlier in previous if level != "NONE" else ():
            old = (
                f"version {earlier.version}",
                await self._catalog.job(await self._catalog.content(earlier), CompileOptions()),
            )
            new = "the new schema", job
            for direction, (name, inner), (other, outer) in (("BACKWARD", old, new), ("FORWARD", new, old)):
                if not level.startswith((direction, "FULL")):
                    continue
                try:
                    is_decided, witness = await self._pool.call(compare, inner, outer)
                except GrammarError:  # The comparison was past a worker's limits.
                    is_decided, witness = Verdict(False)
                if witness is not None:
                    found.conflicts.append(f"{name} accepts {witness or 'the empty text'}, which {other} rejects")
                    found.witnesses.append({"version": earlier.version, "direction": direction, "document": witness})
                elif not is_decided:
                    found.doubts.append(f"it could not be decided whether {other} accepts all that {name} does")
            if found.conflicts:
                break
        return found

    async def _target(self, reference: str) -> Version:
        try:
            version = (await self._catalog.resolve(reference)).version
        except RegistryError as error:
            raise GrammarError(f"a reference cannot be resolved: {error}") from None
        assert version is not None
        return version
