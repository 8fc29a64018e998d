"""Runs the two services for `guiderail serve`. They start together and end together.

Only a compiler that was killed is started again, since the decoder can serve known grammars in the meantime.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping

_SUPERVISED = "GUIDERAIL_SUPERVISED"
_GRACE_SECONDS = 5
_log = logging.getLogger(__name__)


def run(settings: Mapping[str, str], drain_seconds: float) -> int:
    """Run both services until a signal or a failure, and return the exit status.

    `settings` are `GUIDERAIL_*` variables.
    """
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    with tempfile.TemporaryDirectory(prefix="guiderail-") as folder:  # Only this user can reach a socket in it.
        environment = {**os.environ, **settings, "GUIDERAIL_LINK": f"ipc://{folder}/link", _SUPERVISED: "1"}
        compiler, decoder = _start("compiler", environment), _start("decode", environment)
        try:
            while not signals:
                if (decoder.poll() or 0) < 0:  # In any other case, the service has said why it ended.
                    _log.error("the decoder was ended by signal %d", -decoder.returncode)
                if decoder.returncode is not None or (compiler.poll() or 0) > 0:
                    return 1
                if compiler.returncode is not None:
                    _log.warning("the compiler was stopped; starting it again")
                    compiler = _start("compiler", environment)
                time.sleep(0.1)
            # The decoder drains first, since its requests may be waiting for the compiler.
            for service in (decoder, compiler):
                deadline = time.monotonic() + drain_seconds + _GRACE_SECONDS
                if signal.SIGINT not in signals:
                    service.terminate()
                while signal.SIGINT not in signals and service.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.05)
            return 0
        finally:
            _stop(decoder, compiler)


def end_with_supervisor() -> None:
    """In a supervised service, stop when standard input closes, as it does even if the supervisor is killed."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(_SUPERVISED, None):
        threading.Thread(target=watch, daemon=True).start()


def _start(command: str, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    # A session of its own keeps the terminal's Ctrl-C away from it, so that it is stopped once and in order.
    arguments = [sys.executable, "-P", "-m", "guiderail", command]
    return subprocess.Popen(arguments, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def _stop(*services: subprocess.Popen[bytes]) -> None:
    for service in services:
        service.send_signal(signal.SIGINT)
    for service in services:
        try:
            service.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            service.kill()
            service.wait()
