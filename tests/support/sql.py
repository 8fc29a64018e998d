"""Ways to reach a registry's database directly."""

import sqlite3
from contextlib import closing

import psycopg
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from compiler_service.registry.database import open_database
from compiler_service.registry.tables import metadata


def execute(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(script)


def differences(url):
    """Migrate a database, and return how its tables then differ from those that the code expects."""
    engine = open_database(url)
    with engine.connect() as connection:
        found = compare_metadata(MigrationContext.configure(connection), metadata)
    engine.dispose()
    return found
