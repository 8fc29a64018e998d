"""Registered versions and their snapshots on disk, so that they outlast both a restart and the compiler.

It is only a cache: a file that is missing, damaged or unwritable is a miss. The methods block.
"""

import hashlib
import logging
import uuid
from pathlib import Path

from shared.plan import Version
from shared.snapshot import check_seal

_log = logging.getLogger(__name__)


class Disk:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def plan_keys(self) -> list[str]:
        return [path.stem for path in self._folder.glob("*.snapshot")]

    def snapshot(self, key: str) -> bytes | None:
        try:
            data = (self._folder / f"{key}.snapshot").read_bytes()
            check_seal(data)
        except (OSError, ValueError):
            return None
        return data

    def put_snapshot(self, key: str, data: bytes) -> None:
        self._write(self._folder / f"{key}.snapshot", data)

    def version(self, reference: str) -> Version | None:
        try:
            return Version.model_validate_json(self._version_path(reference).read_bytes())
        except (OSError, ValueError):
            return None

    def put_version(self, reference: str, version: Version) -> None:
        if self.version(reference) != version:
            self._write(self._version_path(reference), version.model_dump_json().encode())

    def _version_path(self, reference: str) -> Path:
        return self._folder / f"{hashlib.sha256(reference.encode()).hexdigest()}.version"

    def _write(self, path: Path, data: bytes) -> None:
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            _log.warning("could not keep a grammar on disk: %s", error)
