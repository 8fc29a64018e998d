"""Programs on loopback that a fault or load run starts, kills and starts again. Each ends with the run."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def answers(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


class Program:
    def __init__(
        self, command: Sequence[object], log: Path, environment: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        self.log = log
        self._command, self._options = (
            list(map(str, command)),
            {"env": {**os.environ, **(environment or {})}, **options},
        )
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.kill()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                root = psutil.Process(self.process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def running(self, module: str) -> list[psutil.Process]:
        """Those of its processes that run this module."""
        found = []
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                found += [member] * (module in member.cmdline())
        return found

    def kill(self) -> None:
        """Send SIGKILL to all of its processes, as when a container is killed."""
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()

    def wait_for(self, condition: Callable[[], object], seconds: float = 900) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self._command} did not come up:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.2)


@contextmanager
def postgres(programs: Path) -> Iterator[tuple[Program, str]]:
    """A new PostgreSQL server from the folder that has `initdb`, and its URL."""
    with tempfile.TemporaryDirectory(prefix="guiderail-postgres-") as name:
        folder, port, options = Path(name), free_port(), dict[str, Any](cwd=name)
        if os.geteuid() == 0:  # PostgreSQL refuses to be root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        setup = [
            str(programs / "initdb"),
            "--no-sync",
            "--auth=trust",
            "--username=postgres",
            "--encoding=UTF8",
            "data",
        ]
        subprocess.run(setup, check=True, stdout=subprocess.DEVNULL, **options)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        with Program(command, folder / "log", **options) as server:
            server.wait_for(lambda: "ready to accept" in server.log.read_text())
            yield server, f"postgresql://postgres@127.0.0.1:{port}/postgres"
