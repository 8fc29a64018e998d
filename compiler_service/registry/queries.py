"""The registry's queries, on one connection."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, exists, select, true

from compiler_service.registry.errors import Code, RegistryError
from compiler_service.registry.names import LATEST, is_label
from compiler_service.registry.tables import bindings, head, links, schemas, settings, snapshots, versions
from guiderail_shared.grammar.source import Binding, Source, Version

Showing = Literal["live", "all", "deleted"]
Setting = Literal["compatibility", "budget"]
GLOBAL = ""

_SHOWN: dict[Showing, ColumnElement[bool]] = {
    "live": ~versions.c.is_deleted,
    "all": true(),
    "deleted": versions.c.is_deleted,
}
_FIELDS = versions.c.subject, versions.c.version, schemas.c.kind, schemas.c.digest
_VERSIONS = select(*_FIELDS).select_from(versions.join(schemas))
_BOUND = and_(versions.c.subject == bindings.c.subject, versions.c.version == bindings.c.version)
_BINDINGS = select(*bindings.c, schemas.c.kind, schemas.c.digest).select_from(
    bindings.outerjoin(versions, _BOUND).outerjoin(schemas, schemas.c.id == versions.c.schema_id)
)
_LINKED = and_(versions.c.subject == links.c.subject, versions.c.version == links.c.version)


class SchemaReference(NamedTuple):
    name: str  # As a `$ref` writes it.
    target: Version
    is_declared: bool


class StoredSchema(NamedTuple):
    id: int
    digest: str
    source: Source
    links: Sequence[SchemaReference]
    report: dict[str, Any]


class Queries:
    def __init__(self, connection: Connection) -> None:
        self._run = connection.execute

    def sequence(self) -> int:
        """The number of the last change."""
        return int(self._run(select(head.c.sequence)).scalar_one())

    def subjects(self, showing: Showing) -> list[str]:
        if showing == "deleted":
            return sorted(set(self.subjects("all")) - set(self.subjects("live")))
        return sorted(self._run(select(versions.c.subject).where(_SHOWN[showing]).distinct()).scalars())

    def numbers(self, subject: str, showing: Showing = "live") -> list[int]:
        self.require(subject, "live" if showing == "live" else "all")
        query = select(versions.c.version).where(versions.c.subject == subject, _SHOWN[showing])
        return sorted(self._run(query).scalars())

    def require(self, subject: str, showing: Showing = "live") -> None:
        if not self._run(select(exists().where(versions.c.subject == subject, _SHOWN[showing]))).scalar():
            raise RegistryError(Code.NO_SUBJECT, f"subject '{subject}' not found")

    def binding(self, subject: str, selector: str) -> Binding:
        """One that names a version."""
        query = _BINDINGS.where(bindings.c.subject == subject, bindings.c.selector == selector)
        for row in self._run(query).all():
            if row.digest:
                return _binding(row)
        self.require(subject)
        if is_label(selector):  # Confluent's code for a version that is neither a number nor `latest`.
            raise RegistryError(Code.INVALID_VERSION, f"label '{subject}/{selector}' not found")
        raise RegistryError(Code.NO_VERSION, f"version '{subject}/{selector}' not found")

    def version(self, subject: str, selector: str, showing: Showing = "live") -> Version:
        if showing == "live" or is_label(selector):
            found = self.binding(subject, selector).version
        else:
            self.require(subject, "all")
            numbered = true() if selector == LATEST else versions.c.version == int(selector)
            found = next(iter(self.newest(subject, 1, showing, numbered)), None)
        if found is None:
            raise RegistryError(Code.NO_VERSION, f"version '{subject}/{selector}' not found")
        return found

    def newest(
        self, subject: str, count: int | None, showing: Showing = "live", *conditions: ColumnElement[bool]
    ) -> list[Version]:
        query = _VERSIONS.where(versions.c.subject == subject, _SHOWN[showing], *conditions)
        return [Version(**row._mapping) for row in self._run(query.order_by(versions.c.version.desc()).limit(count))]

    def with_content(self, subject: str, digest: str, showing: Showing = "live") -> Version | None:
        return next((one for one in reversed(self.uses(digest, showing)) if one.subject == subject), None)

    def uses(self, digest: str, showing: Showing) -> list[Version]:
        rows = self._run(_VERSIONS.where(schemas.c.digest == digest, _SHOWN[showing]))
        return sorted((Version(**row._mapping) for row in rows), key=lambda one: (one.subject, one.version))

    def referrers(self, subject: str, showing: Showing = "live") -> Sequence[Any]:
        """Each version that refers to one of the subject's, which is its `target`."""
        columns = versions.c.subject, versions.c.version, versions.c.schema_id, links.c.version.label("target")
        joined = links.join(versions, versions.c.schema_id == links.c.schema_id)
        return self._run(select(*columns).select_from(joined).where(links.c.subject == subject, _SHOWN[showing])).all()

    def labels(self, subject: str) -> dict[str, int]:
        query = select(bindings.c.selector, bindings.c.version).where(bindings.c.subject == subject)
        rows = self._run(query.where(bindings.c.version.is_not(None)))
        return dict(sorted((selector, number) for selector, number in rows if is_label(selector)))

    def changes(self, after: int | None) -> tuple[int, list[Binding]]:
        """The last change's number, and the bindings that changed since an earlier one, or else all that hold."""
        sequence = self.sequence()  # It is read first, so a change in between is sent twice rather than never.
        wanted = bindings.c.version.is_not(None) if after is None else bindings.c.sequence > after
        return sequence, [_binding(row) for row in self._run(_BINDINGS.where(wanted).order_by(bindings.c.sequence))]

    def schema(self, name: int | str) -> StoredSchema:
        """By id, or by its digest or the start of that."""
        match = schemas.c.id == name if isinstance(name, int) else schemas.c.digest.between(name, name.ljust(64, "f"))
        if (row := self._run(select(schemas).where(match)).first()) is None:
            raise RegistryError(Code.NO_SCHEMA, f"schema '{name}' not found")
        joined = links.join(versions, _LINKED).join(schemas, schemas.c.id == versions.c.schema_id)
        query = select(links.c.name, links.c.is_declared, *_FIELDS).select_from(joined)
        found = [
            SchemaReference(one.name, _version(one), one.is_declared)
            for one in self._run(query.where(links.c.schema_id == row.id).order_by(links.c.position))
        ]
        return StoredSchema(row.id, row.digest, Source(kind=row.kind, text=row.source), found, json.loads(row.report))

    def setting(self, subject: str, name: Setting) -> str | None:
        query = select(settings.c.value).where(settings.c.subject == subject, settings.c.name == name)
        return self._run(query).scalar()

    def level(self, subject: str) -> str:
        return self.setting(subject, "compatibility") or self.setting(GLOBAL, "compatibility") or "NONE"

    def rivals(self, subject: str) -> tuple[str, list[Version]]:
        """The subject's compatibility level, and the versions that it holds a new one to."""
        level = self.level(subject)
        return level, [] if level == "NONE" else self.newest(subject, None if level.endswith("TRANSITIVE") else 1)

    def snapshot(self, plan_key: str) -> bytes | None:
        return self._run(select(snapshots.c.data).where(snapshots.c.plan_key == plan_key)).scalar()


def _version(row: Any) -> Version:
    return Version(subject=row.subject, version=row.version, kind=row.kind, digest=row.digest)


def _binding(row: Any) -> Binding:
    reference = f"{row.subject}/{row.selector}"
    return Binding(reference=reference, sequence=row.sequence, version=_version(row) if row.digest else None)
