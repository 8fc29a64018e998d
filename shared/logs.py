"""Logs: a JSON object a line, or plain lines on a terminal. Each names the request that it arose in.

An exception's message can quote a prompt or a header, so a traceback is logged with only the exception's type.
"""

import logging
import re
import sys
import time
import traceback
import uuid
from contextvars import ContextVar
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pythonjsonlogger.json import JsonFormatter

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
CALLER = web.RequestKey("caller", str)  # Stands for a request's API key. Different callers share no cached prefix.
_HEADER = "X-Request-Id"
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED = ("/health", "/metrics", "/decoders")
_HUNG_UP = 499  # As nginx logs it.
_log = logging.getLogger(__name__)


class _WithoutMessages(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return f"{''.join(traceback.format_tb(ei[2]))}{getattr(ei[0], '__name__', '')}"


class _Json(_WithoutMessages, JsonFormatter):
    pass


def start_logging() -> None:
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
    for package in ("compiler_service", "decode_service", "guiderail", "shared"):
        logging.getLogger(package).setLevel(logging.INFO)


def log_requests(app: web.Application) -> None:
    """Give each request an id, unless it has brought one, and log a line when it ends."""
    app.middlewares.insert(0, _logged)
    app.on_response_prepare.append(_show_request_id)


def _add_request_id(record: logging.LogRecord) -> bool:
    if request_id := REQUEST_ID.get():
        record.request_id = request_id
    return True


@web.middleware
async def _logged(request: web.Request, handler: Handler) -> web.StreamResponse:
    given, start, status = request.headers.get(_HEADER, ""), time.monotonic(), _HUNG_UP
    REQUEST_ID.set(given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex)
    try:
        response = await handler(request)
        status = response.status
        return response
    except web.HTTPException as answer:
        status = answer.status
        raise
    finally:
        if request.path not in _POLLED or status != 200:
            method, path, seconds = request.method, request.rel_url.raw_path[:300], round(time.monotonic() - start, 4)
            fields = {"method": method, "path": path, "status": status, "seconds": seconds}
            _log.info("%s %s %d", method, path, status, extra={**fields, "caller": request.get(CALLER)})


async def _show_request_id(_request: web.Request, response: web.StreamResponse) -> None:
    if request_id := REQUEST_ID.get():
        response.headers[_HEADER] = request_id
