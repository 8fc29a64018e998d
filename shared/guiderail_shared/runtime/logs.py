"""Sets up logs: a JSON object a line, or plain lines on a terminal. Each names the request that it arose in.

An exception's message can quote a prompt or a header, so a traceback is logged with only the exception's type.
"""

import logging
import sys
import traceback
from contextvars import ContextVar
from typing import Any

from pythonjsonlogger.json import JsonFormatter

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
_log = logging.getLogger(__name__)


class _WithoutMessages(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return f"{''.join(traceback.format_tb(ei[2]))}{getattr(ei[0], '__name__', '')}"


class _Json(_WithoutMessages, JsonFormatter):
    pass


def start_logging() -> None:
    """Send this process's logs, warnings and uncaught exceptions to standard error."""
    handler = logging.StreamHandler()
    if sys.stderr.isatty():
        handler.setFormatter(_WithoutMessages("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    else:
        names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
        handler.setFormatter(_Json("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp="time"))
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
