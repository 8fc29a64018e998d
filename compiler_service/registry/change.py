"""Makes one change to the registry. No other runs in any process, so what it reads stays true until it commits."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, delete, exists, func, insert, select, update

from compiler_service.registry.errors import Code, RegistryError
from compiler_service.registry.names import LATEST
from compiler_service.registry.queries import Queries, SchemaReference, Setting
from compiler_service.registry.tables import bindings, head, schema_references, schemas, settings, snapshots, versions
from guiderail_shared.grammar.source import EDITION, CompileOptions, Source, Version, snapshot_key


class Content(NamedTuple):
    """A source with its references resolved."""

    source: Source
    references: Sequence[SchemaReference] = ()

    @property
    def digest(self) -> str:
        """The hash that identifies the source together with the content of what it refers to."""
        return self.source.digest({one.name: one.target for one in self.references})


class ConcurrentChangeError(Exception):
    """The subject's compatibility level, or a version to compare with, has changed since the content was checked."""


class Change(Queries):
    """One transaction that edits the registry. Making it takes the write lock, and the next change's `number`."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._connection = connection
        self.number: int = self._run(
            update(head).values(sequence=head.c.sequence + 1).returning(head.c.sequence)
        ).scalar_one()

    def add_version(
        self,
        subject: str,
        content: Content,
        report: Mapping[str, Any],
        baseline: tuple[str, list[Version]],
        snapshot: bytes | None = None,
    ) -> Version:
        """Return the subject's version with this content, adding one if there is none.

        `baseline` is what the content was checked against. Raises `ConcurrentChangeError` if that is out of date.
        """
        digest = content.digest
        if existing := self.with_content(subject, digest):
            return existing
        if self.baseline(subject) != baseline:
            raise ConcurrentChangeError
        for _, target, _ in content.references:
            if target not in self.newest(target.subject, 1, "live", versions.c.version == target.version):
                raise RegistryError(Code.INVALID_SCHEMA, f"the version '{target.reference}' has just been deleted")
        schema_id = self._run(select(schemas.c.id).where(schemas.c.digest == digest)).scalar()
        schema_id = schema_id or self._add_schema(content, report)
        if snapshot:  # With the version, or its first push could find none and compile it again.
            put_snapshot(self._connection, snapshot_key(digest, CompileOptions(), ""), digest, snapshot)
        highest = self._run(select(func.max(versions.c.version)).where(versions.c.subject == subject)).scalar()
        number = 1 + (highest or 0)
        self._run(insert(versions).values(subject=subject, version=number, schema_id=schema_id, is_deleted=False))
        for selector in (str(number), LATEST):
            self._bind(subject, selector, number)
        return Version(subject=subject, version=number, kind=content.source.kind, digest=digest)

    def delete_version(self, subject: str, selector: str, permanently: bool) -> int:
        """Soft-delete a version, or remove a soft-deleted one `permanently`. Return its number."""
        number = self.version(subject, selector, "all" if permanently or selector.isdigit() else "live").version
        name, is_deleted = f"{subject}/{number}", number in self.numbers(subject, "deleted")
        if permanently and not is_deleted:
            raise RegistryError(Code.VERSION_IS_LIVE, f"version '{name}' must be soft-deleted first")
        if is_deleted and not permanently:
            raise RegistryError(Code.VERSION_IS_DELETED, f"version '{name}' is already soft-deleted")
        for label, labelled in self.labels(subject).items():
            if labelled == number:
                raise RegistryError(Code.REFERENCED, f"version '{name}' has the label '{label}'; move or remove it")
        self._delete(subject, {number}, permanently)
        return number

    def delete_subject(self, subject: str, permanently: bool) -> list[int]:
        """Soft-delete a subject's versions, or remove a soft-deleted subject `permanently`. Return their numbers."""
        numbers = self.numbers(subject, "all")
        live = sorted(set(numbers) - set(self.numbers(subject, "deleted")))
        if permanently and live:
            raise RegistryError(Code.SUBJECT_IS_LIVE, f"subject '{subject}' must be soft-deleted first")
        if not permanently and not live:
            raise RegistryError(Code.SUBJECT_IS_DELETED, f"subject '{subject}' is already soft-deleted")
        self._delete(subject, set(live or numbers), permanently)
        for label in self.labels(subject):
            self._bind(subject, label, None)
        if permanently:
            self._run(delete(settings).where(settings.c.subject == subject))
        return live or numbers

    def move_label(self, subject: str, label: str, selector: str) -> int:
        """Put a label on the selected version, and return that version's number."""
        number = self.version(subject, selector).version
        self._bind(subject, label, number)
        return number

    def remove_label(self, subject: str, label: str) -> int:
        """Remove a label, and return the number of the version that had it."""
        self.require(subject)
        if (number := self.labels(subject).get(label)) is None:
            raise RegistryError(Code.NO_VERSION, f"label '{subject}/{label}' not found")
        self._bind(subject, label, None)
        return number

    def configure(self, subject: str, name: Setting, value: str | None) -> str | None:
        """Set one of a subject's settings, or remove it with None. Return what it was."""
        before = self.setting(subject, name)
        if value is None:
            self._run(delete(settings).where(settings.c.subject == subject, settings.c.name == name))
        else:
            self._put(settings, {"subject": subject, "name": name}, value=value)
        return before

    def _add_schema(self, content: Content, report: Mapping[str, Any]) -> int:
        source = content.source
        row = {"digest": content.digest, "kind": source.kind, "source": source.text, "report": json.dumps(report)}
        schema_id: int = self._run(insert(schemas).values(row).returning(schemas.c.id)).scalar_one()
        for position, (name, target, is_declared) in enumerate(content.references):
            values = schema_id, position, name, target.subject, target.version, is_declared
            self._run(insert(schema_references).values(values))
        return schema_id

    def _delete(self, subject: str, numbers: Collection[int], permanently: bool) -> None:
        for one in self.referrers(subject, "all" if permanently else "live"):
            if one.target in numbers and not (one.subject == subject and one.version in numbers):
                message = f"version '{subject}/{one.target}' is referenced by '{one.subject}/{one.version}'"
                raise RegistryError(Code.REFERENCED, message)
        for number in numbers:
            this = versions.c.subject == subject, versions.c.version == number
            if permanently:
                schema_id = self._run(delete(versions).where(*this).returning(versions.c.schema_id)).scalar_one()
                is_used = exists().where(versions.c.schema_id == schema_id)
                self._run(delete(schemas).where(schemas.c.id == schema_id, ~is_used))
            else:
                self._run(update(versions).where(*this).values(is_deleted=True))
                self._bind(subject, str(number), None)
        self._bind(subject, LATEST, next((one.version for one in self.newest(subject, 1)), None))

    def _bind(self, subject: str, selector: str, number: int | None) -> None:
        """Point a selector at a version, or at none, as of this change."""
        self._put(bindings, {"subject": subject, "selector": selector}, version=number, sequence=self.number)

    def _put(self, table: Table, key: Mapping[str, str], **values: object) -> None:
        if not self._run(update(table).filter_by(**key).values(values)).rowcount:
            self._run(insert(table).values(**key, **values))


def put_snapshot(connection: Connection, key: str, digest: str, data: bytes) -> None:
    """Store a snapshot of the schema with this digest, in place of any under the same key."""
    schema_id = select(schemas.c.id).where(schemas.c.digest == digest).scalar_subquery()
    connection.execute(delete(snapshots).where(snapshots.c.plan_key == key))
    connection.execute(insert(snapshots).values(plan_key=key, schema_id=schema_id, edition=EDITION, data=data))
