"""Opens SQLite or PostgreSQL and brings its tables up to date. All that differs between the two is here."""

from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

import guiderail_migrations

# Two compilers may start at once, and only one of them may migrate.
_MIGRATION_LOCK = {"sqlite": "BEGIN IMMEDIATE", "postgresql": "SELECT pg_advisory_xact_lock(hashtext('guiderail'))"}
# Without these, a server that vanishes from the network would hold a thread for many minutes.
_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "10000", "keepalives_idle": "5"}


def open_database(address: str | URL) -> Engine:
    """Connect to a database, and run the migrations that it lacks."""
    url = make_url(address)
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        url = url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query})
    elif url.get_backend_name() != "sqlite":
        raise ArgumentError(f"the URL must start with sqlite: or postgresql:, not {url.drivername}:")
    elif url.database in (None, "", ":memory:"):
        raise ArgumentError("SQLite needs a file, since each connection would have a memory of its own")
    engine = create_engine(url, pool_pre_ping=True, hide_parameters=True)
    event.listen(engine, "connect", _configure_sqlite if engine.dialect.name == "sqlite" else _configure_postgresql)
    config = Config()
    config.set_main_option("script_location", str(Path(guiderail_migrations.__file__).parent).replace("%", "%%"))
    with engine.begin() as connection:
        connection.exec_driver_sql(_MIGRATION_LOCK[engine.dialect.name])
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return engine


def cause_of(error: Exception) -> str:
    """Describe a database's error in one line, without the SQL statement."""
    inner = getattr(error, "orig", None) if isinstance(error, SQLAlchemyError) else None
    return str(inner or error).partition("\n")[0]


def _configure_sqlite(connection: Any, _record: object) -> None:
    for pragma in ("busy_timeout = 30000", "journal_mode = WAL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _configure_postgresql(connection: Any, _record: object) -> None:
    # A compiler that freezes in the middle of a change must not keep all others from writing.
    connection.execute("SET idle_in_transaction_session_timeout = '20s'")
    connection.commit()
