"""Keeps on disk the version that each reference names, and those versions' snapshots.

They outlast both a restart and the compiler. It is only a cache: what is missing, damaged or unwritable is a miss. The
methods block.
"""

import fcntl
import logging
import shutil
import sqlite3
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from guiderail_shared.grammar.snapshot import verify_checksum
from guiderail_shared.grammar.source import Binding, Version

_TABLES = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS bindings (reference TEXT PRIMARY KEY, sequence INTEGER, digest TEXT, version TEXT);
    CREATE INDEX IF NOT EXISTS by_digest ON bindings (digest);
"""
# An answer may overtake the changes that came before it.
_BIND = """
    INSERT INTO bindings VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET sequence = excluded.sequence, digest = excluded.digest, version = excluded.version
    WHERE excluded.sequence > sequence
"""
_log = logging.getLogger(__name__)


class DiskCache:
    """One decoder's folder: a SQLite table of bindings, and a file for each snapshot."""

    def __init__(self, folder: Path) -> None:
        self._snapshots = folder / "snapshots"
        self._snapshots.mkdir(parents=True, exist_ok=True)
        self._folder_lock = _lock_folder(folder)
        self._lock = threading.Lock()
        try:
            self._database = _open(folder / "bindings.db")
        except sqlite3.DatabaseError as error:
            _log.warning("the list of known versions is damaged, and is started afresh: %s", error)
            for path in folder.glob("bindings.db*"):
                path.unlink()
            self._database = _open(folder / "bindings.db")

    def close(self) -> None:
        with self._lock:
            self._database.close()
        self._folder_lock.close()

    def held_digests(self, key_of: Callable[[str], str]) -> list[str]:
        """List the digests whose snapshot `key_of(digest)` is here. An empty file, as after a power cut, is not."""
        paths = {digest: self._snapshots / digest / key_of(digest) for digest in self._digests()}
        return [digest for digest, path in paths.items() if path.exists() and path.stat().st_size]

    def snapshot(self, digest: str, key: str) -> bytes | None:
        """Read a snapshot. Return None if it is missing or fails its seal."""
        try:
            data = (self._snapshots / digest / key).read_bytes()
            verify_checksum(data)
        except (OSError, ValueError):
            return None
        return data

    def put_snapshot(self, digest: str, key: str, data: bytes) -> bool:
        """Write a snapshot atomically, and tell whether that succeeded."""
        partial = self._snapshots / digest / f"{uuid.uuid4().hex}.partial"
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(partial.with_name(key))
        except OSError as error:
            _log.warning("could not keep a grammar on disk: %s", error)
            with suppress(OSError):
                partial.unlink()
            return False
        return True

    def version(self, reference: str) -> Version | None:
        """Return the version that a reference was last known to name, if any."""
        with self._lock, suppress(sqlite3.Error, ValueError):
            for (text,) in self._rows("SELECT version FROM bindings WHERE reference = ?", reference):
                return Version.model_validate_json(text) if text else None
        return None

    def bind(self, bindings: Sequence[Binding], is_whole: bool = False) -> list[str]:
        """Record what references name. With `is_whole`, these bindings replace all others.

        Remove the snapshots of the digests that nothing names any more, and return those digests. Raises
        `sqlite3.Error`.
        """
        with self._lock, self._database:
            if is_whole:
                self._rows("DELETE FROM bindings")
                candidates = self._digests()
            else:
                query, gone = "SELECT digest FROM bindings WHERE reference = ?", (b for b in bindings if not b.version)
                candidates = [digest for one in gone for (digest,) in self._rows(query, one.reference) if digest]
            self._database.executemany(_BIND, map(_row, bindings))
            unused = [one for one in set(candidates) if not self._rows("SELECT 1 FROM bindings WHERE digest = ?", one)]
        for digest in unused:
            shutil.rmtree(self._snapshots / digest, ignore_errors=True)
        return unused

    def _digests(self) -> list[str]:
        return [path.name for path in self._snapshots.glob("[0-9a-f]" * 64)]

    def _rows(self, statement: str, *values: str) -> list[tuple[str]]:
        return self._database.execute(statement, values).fetchall()


def _lock_folder(folder: Path) -> BinaryIO:
    """Lock the folder for this decoder alone, until the file that is returned is closed.

    Another decoder may follow another registry, in which the same references name other grammars.
    """
    file = (folder / "lock").open("wb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise OSError(f"another decoder is using {folder}; give each its own --data-dir") from None
    return file


def _open(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=30, check_same_thread=False)
    database.executescript(_TABLES)
    if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("it fails SQLite's check")
    return database


def _row(binding: Binding) -> tuple[object, ...]:
    version = binding.version
    return binding.reference, binding.sequence, version and version.digest, version and version.model_dump_json()
