"""Reads the registry's tables, on one connection."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, exists, select, true

from compiler_service.registry.errors import Code, RegistryError
from compiler_service.registry.names import LATEST, is_label
from compiler_service.registry.tables import bindings, head, schema_references, schemas, settings, snapshots, versions
from guiderail_shared.grammar.source import Binding, Source, Version

Visibility = Literal["live", "all", "deleted"]
Setting = Literal["compatibility", "budget"]
GLOBAL = ""

_VISIBLE: dict[Visibility, ColumnElement[bool]] = {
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
_REFERENCED = and_(versions.c.subject == schema_references.c.subject, versions.c.version == schema_references.c.version)


class SchemaReference(NamedTuple):
    """A schema's reference to another version: declared in `references`, or written as a `registry:` URI."""

    name: str  # As a `$ref` writes it.
    target: Version
    is_declared: bool


class StoredSchema(NamedTuple):
    id: int
    digest: str
    source: Source
    references: Sequence[SchemaReference]
    report: dict[str, Any]


class Queries:
    """The registry's read-only queries. A `visibility` selects live versions, soft-deleted ones, or all."""

    def __init__(self, connection: Connection) -> None:
        self._run = connection.execute

    def sequence(self) -> int:
        """Return the number of the last change."""
        return int(self._run(select(head.c.sequence)).scalar_one())

    def subjects(self, visibility: Visibility) -> list[str]:
        """List the subjects in order. One counts as deleted only if it has no live version."""
        if visibility == "deleted":
            return sorted(set(self.subjects("all")) - set(self.subjects("live")))
        return sorted(self._run(select(versions.c.subject).where(_VISIBLE[visibility]).distinct()).scalars())

    def numbers(self, subject: str, visibility: Visibility = "live") -> list[int]:
        """List a subject's version numbers in order."""
        self.require(subject, "live" if visibility == "live" else "all")
        query = select(versions.c.version).where(versions.c.subject == subject, _VISIBLE[visibility])
        return sorted(self._run(query).scalars())

    def require(self, subject: str, visibility: Visibility = "live") -> None:
        """Raise a `RegistryError` unless the subject has a visible version."""
        if not self._run(select(exists().where(versions.c.subject == subject, _VISIBLE[visibility]))).scalar():
            raise RegistryError(Code.NO_SUBJECT, f"subject '{subject}' not found")

    def binding(self, subject: str, selector: str) -> Binding:
        """Find the binding of a selector to a live version. Raises a `RegistryError` if it names none."""
        query = _BINDINGS.where(bindings.c.subject == subject, bindings.c.selector == selector)
        for row in self._run(query).all():
            if row.digest:
                return _binding(row)
        self.require(subject)
        if is_label(selector):  # Confluent's code for a version that is neither a number nor `latest`.
            raise RegistryError(Code.INVALID_VERSION, f"label '{subject}/{selector}' not found")
        raise RegistryError(Code.NO_VERSION, f"version '{subject}/{selector}' not found")

    def version(self, subject: str, selector: str, visibility: Visibility = "live") -> Version:
        """Find the version that a selector names. Raises a `RegistryError` if there is none."""
        if visibility == "live" or is_label(selector):
            found = self.binding(subject, selector).version
        else:
            self.require(subject, "all")
            numbered = true() if selector == LATEST else versions.c.version == int(selector)
            found = next(iter(self.newest(subject, 1, visibility, numbered)), None)
        if found is None:
            raise RegistryError(Code.NO_VERSION, f"version '{subject}/{selector}' not found")
        return found

    def newest(
        self, subject: str, count: int | None, visibility: Visibility = "live", *conditions: ColumnElement[bool]
    ) -> list[Version]:
        """List a subject's versions, newest first: at most `count`, or all if that is None."""
        query = _VERSIONS.where(versions.c.subject == subject, _VISIBLE[visibility], *conditions)
        return [Version(**row._mapping) for row in self._run(query.order_by(versions.c.version.desc()).limit(count))]

    def with_content(self, subject: str, digest: str, visibility: Visibility = "live") -> Version | None:
        """Find the subject's newest version whose schema has this digest."""
        return next((one for one in reversed(self.uses(digest, visibility)) if one.subject == subject), None)

    def uses(self, digest: str, visibility: Visibility) -> list[Version]:
        """List the versions, of any subject, whose schema has this digest."""
        rows = self._run(_VERSIONS.where(schemas.c.digest == digest, _VISIBLE[visibility]))
        return sorted((Version(**row._mapping) for row in rows), key=lambda one: (one.subject, one.version))

    def referrers(self, subject: str, visibility: Visibility = "live") -> Sequence[Any]:
        """List each version that refers to one of the subject's. A row's `target` is the number referred to."""
        target = schema_references.c.version.label("target")
        joined = schema_references.join(versions, versions.c.schema_id == schema_references.c.schema_id)
        query = select(versions.c.subject, versions.c.version, versions.c.schema_id, target).select_from(joined)
        return self._run(query.where(schema_references.c.subject == subject, _VISIBLE[visibility])).all()

    def labels(self, subject: str) -> dict[str, int]:
        """Return the version number under each of a subject's labels."""
        query = select(bindings.c.selector, bindings.c.version).where(bindings.c.subject == subject)
        rows = self._run(query.where(bindings.c.version.is_not(None)))
        return dict(sorted((selector, number) for selector, number in rows if is_label(selector)))

    def changes(self, after: int | None) -> tuple[int, list[Binding]]:
        """Return the last change's number, and the bindings changed since `after`, or for None all that hold."""
        sequence = self.sequence()  # It is read first, so a change in between is sent twice rather than never.
        wanted = bindings.c.version.is_not(None) if after is None else bindings.c.sequence > after
        return sequence, [_binding(row) for row in self._run(_BINDINGS.where(wanted).order_by(bindings.c.sequence))]

    def schema(self, name: int | str) -> StoredSchema:
        """Find a schema by its id, or by its digest or the start of that."""
        match = schemas.c.id == name if isinstance(name, int) else schemas.c.digest.between(name, name.ljust(64, "f"))
        if (row := self._run(select(schemas).where(match)).first()) is None:
            raise RegistryError(Code.NO_SCHEMA, f"schema '{name}' not found")
        joined = schema_references.join(versions, _REFERENCED).join(schemas, schemas.c.id == versions.c.schema_id)
        query = select(schema_references.c.name, schema_references.c.is_declared, *_FIELDS).select_from(joined)
        query = query.where(schema_references.c.schema_id == row.id).order_by(schema_references.c.position)
        found = [SchemaReference(one.name, _version(one), one.is_declared) for one in self._run(query)]
        return StoredSchema(row.id, row.digest, Source(kind=row.kind, text=row.source), found, json.loads(row.report))

    def setting(self, subject: str, name: Setting) -> str | None:
        query = select(settings.c.value).where(settings.c.subject == subject, settings.c.name == name)
        return self._run(query).scalar()

    def level(self, subject: str) -> str:
        """Return the compatibility level in force: the subject's own, else the global one, else `NONE`."""
        return self.setting(subject, "compatibility") or self.setting(GLOBAL, "compatibility") or "NONE"

    def baseline(self, subject: str, level: str | None = None) -> tuple[str, list[Version]]:
        """Return a compatibility level, by default the subject's, and the versions that it holds a new one to."""
        level = level or self.level(subject)
        return level, [] if level == "NONE" else self.newest(subject, None if level.endswith("TRANSITIVE") else 1)

    def snapshot(self, key: str) -> bytes | None:
        return self._run(select(snapshots.c.data).where(snapshots.c.plan_key == key)).scalar()


def _version(row: Any) -> Version:
    return Version(subject=row.subject, version=row.version, kind=row.kind, digest=row.digest)


def _binding(row: Any) -> Binding:
    reference = f"{row.subject}/{row.selector}"
    return Binding(reference=reference, sequence=row.sequence, version=_version(row) if row.digest else None)
