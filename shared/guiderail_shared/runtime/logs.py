"""Sets up logs: a JSON object a line, or plain lines on a terminal. Each names the request that it arose in.

An exception's message can quote a prompt or a header, so a traceback is logged with only the exception's type.
"""

import json
import logging
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}  # A record's other attributes are its `extra`.
_log = logging.getLogger(__name__)


class _WithoutMessages(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return f"{''.join(traceback.format_tb(ei[2]))}{getattr(ei[0], '__name__', '')}"


class _Json(_WithoutMessages):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {"level": record.levelname, "logger": record.name, "message": record.getMessage()}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        for name, value in vars(record).items():
            if name not in _STANDARD:
                fields[name] = value if value is None or isinstance(value, (str, int, float)) else str(value)
        fields["time"] = datetime.fromtimestamp(record.created, UTC).isoformat()
        return json.dumps(fields)


def start_logging() -> None:
    """Send this process's logs, warnings and uncaught exceptions to standard error."""
    handler = logging.StreamHandler()
    if sys.stderr.isatty():
        handler.setFormatter(_WithoutMessages("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    else:
        handler.setFormatter(_Json())
    # No line shows where it was logged from, which takes time to find. The Logging HOWTO names these switches.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler.addFilter(_add_request_id)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: _log.critical("the process failed", exc_info=error)
    for package in ("compiler_service", "decode_service", "guiderail", "guiderail_shared"):
        logging.getLogger(package).setLevel(logging.INFO)


def _add_request_id(record: logging.LogRecord) -> bool:
    if request_id := REQUEST_ID.get():
        record.request_id = request_id
    return True
