"""An empty database of each kind. PostgreSQL's is on the server that `TEST_POSTGRES_URL` names.

As a program, it runs a command beside a new server from `TEST_POSTGRES_BIN`, with that variable set.
"""

import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from benchmarks.processes import postgres

KINDS = ("sqlite", "postgresql")


def provided(variable):
    """The value of a variable that `.ci/run` sets. Without it the test is skipped."""
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set; .ci/run sets it")


@contextmanager
def database(kind, folder):
    if kind == "sqlite":
        yield f"sqlite:///{folder}/registry.db"
        return
    server, name = provided("TEST_POSTGRES_URL"), f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield f"{server.rpartition('/')[0]}/{name}"
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


if __name__ == "__main__":
    with postgres(Path(os.environ["TEST_POSTGRES_BIN"])) as (_, url):
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"TEST_POSTGRES_URL": url}))
