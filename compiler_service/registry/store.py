"""Every SQL statement of the registry. The methods block; the service calls them in threads."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, ColumnElement, Connection, Table, create_engine, delete, event, func, insert, select
from sqlalchemy.exc import ArgumentError, IntegrityError

import migrations
from compiler_service.registry.tables import schemas, snapshots, subjects, versions
from shared.plan import Source, Version

_ATTEMPTS = 20
_VERSIONS = select(
    subjects.c.name.label("subject"), versions.c.version, versions.c.sequence, schemas.c.kind, schemas.c.digest
).select_from(versions.join(subjects).join(schemas))


class NotFoundError(LookupError):
    """`what` is "subject", "version" or "schema"."""

    def __init__(self, what: str, name: object) -> None:
        super().__init__(f"{what} '{name}' not found")
        self.what = what


class StoredSchema(NamedTuple):
    id: int
    source: Source


class Store:
    def __init__(self, url: str | URL) -> None:
        """Connect, and bring the tables up to date."""
        self._engine = create_engine(url, pool_pre_ping=True)
        if self._engine.dialect.name == "sqlite":
            if self._engine.url.database in (None, "", ":memory:"):
                raise ArgumentError("SQLite needs a file, since each connection would have a memory of its own")
            event.listen(self._engine, "connect", _configure_sqlite)
        config = Config()
        config.set_main_option("script_location", str(Path(migrations.__file__).parent).replace("%", "%%"))
        with self._engine.begin() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")

    def close(self) -> None:
        self._engine.dispose()

    def subjects(self) -> list[str]:
        return [row.name for row in self._rows(select(subjects.c.name).order_by(subjects.c.name))]

    def version_numbers(self, subject: str) -> list[int]:
        query = _VERSIONS.where(subjects.c.name == subject).order_by(versions.c.version)
        if numbers := [row.version for row in self._rows(query)]:
            return numbers
        raise NotFoundError("subject", subject)

    def version(self, subject: str, number: int | None) -> Version:
        """The latest, if no number is given."""
        query = _VERSIONS.where(subjects.c.name == subject).order_by(versions.c.version.desc()).limit(1)
        if found := self._versions(query if number is None else query.where(versions.c.version == number)):
            return found[0]
        self.version_numbers(subject)
        raise NotFoundError("version", f"{subject}/{number}")

    def newest_versions(self) -> list[Version]:
        newest = select(func.max(versions.c.sequence)).group_by(versions.c.subject_id)
        return self._versions(_VERSIONS.where(versions.c.sequence.in_(newest)).order_by(versions.c.sequence))

    def versions_after(self, sequence: int) -> list[Version]:
        return self._versions(_VERSIONS.where(versions.c.sequence > sequence).order_by(versions.c.sequence))

    def schema(self, name: int | str) -> StoredSchema:
        """By id, or by digest."""
        for row in self._rows(
            select(schemas).where((schemas.c.id if isinstance(name, int) else schemas.c.digest) == name)
        ):
            return StoredSchema(row.id, Source(kind=row.kind, text=row.source))
        raise NotFoundError("schema", name)

    def add_version(self, subject: str, source: Source, digest: str) -> Version:
        """The subject's version with this content, which is added if there is none."""
        for _ in range(_ATTEMPTS):
            try:
                with self._engine.begin() as connection:
                    number = _add_version(connection, subject, source, digest)
            except IntegrityError:
                continue  # Another writer took the name or the number first.
            return self.version(subject, number)
        raise RuntimeError(f"too many simultaneous registrations under subject '{subject}'")

    def snapshot(self, plan_key: str) -> bytes | None:
        rows = self._rows(select(snapshots.c.data).where(snapshots.c.plan_key == plan_key))
        return rows[0].data if rows else None

    def put_snapshot(self, plan_key: str, digest: str, data: bytes) -> None:
        schema_id = select(schemas.c.id).where(schemas.c.digest == digest).scalar_subquery()
        with suppress(IntegrityError), self._engine.begin() as connection:  # Another writer's copy is as good.
            connection.execute(delete(snapshots).where(snapshots.c.plan_key == plan_key))
            connection.execute(insert(snapshots).values(plan_key=plan_key, schema_id=schema_id, data=data))

    def _versions(self, query: Any) -> list[Version]:
        return [Version(**row._mapping) for row in self._rows(query)]

    def _rows(self, query: Any) -> list[Any]:
        with self._engine.connect() as connection:
            return list(connection.execute(query))


def _add_version(connection: Connection, subject: str, source: Source, digest: str) -> int:
    subject_id = _row_id(connection, subjects, subjects.c.name == subject, name=subject)
    schema_id = _row_id(
        connection, schemas, schemas.c.digest == digest, digest=digest, kind=source.kind, source=source.text
    )
    ours = versions.c.subject_id == subject_id
    # The number is read first, so that a version added after either read makes the insert fail.
    number: int = 1 + (connection.scalar(select(func.max(versions.c.version)).where(ours)) or 0)
    existing: int | None = connection.scalar(select(versions.c.version).where(ours, versions.c.schema_id == schema_id))
    if existing is None:
        connection.execute(insert(versions).values(subject_id=subject_id, version=number, schema_id=schema_id))
    return existing or number


def _row_id(connection: Connection, table: Table, match: ColumnElement[bool], **values: str) -> int:
    found: int | None = connection.scalar(select(table.c.id).where(match))
    return found or connection.execute(insert(table).values(values).returning(table.c.id)).scalar_one()


def _configure_sqlite(connection: Any, _record: object) -> None:
    for pragma in ("busy_timeout = 30000", "journal_mode = WAL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
