"""Gives each HTTP request an id, and logs a line when it ends."""

import logging
import re
import secrets
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from guiderail_shared.runtime.logs import REQUEST_ID

CALLER = web.RequestKey("caller", str)  # Stands for a request's API key. Different callers share no cached prefix.
_HEADER = "X-Request-Id"
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED = ("/health", "/metrics", "/decoders")
_HUNG_UP = 499  # As nginx logs it.
_log = logging.getLogger(__name__)


def log_requests(app: web.Application) -> None:
    """Give each request an id, unless it has brought one, and log a line when it ends."""
    app.middlewares.insert(0, _logged)
    app.on_response_prepare.append(_show_request_id)


@web.middleware
async def _logged(request: web.Request, handler: Handler) -> web.StreamResponse:
    given, start, status = request.headers.get(_HEADER, ""), time.monotonic(), _HUNG_UP
    REQUEST_ID.set(given if _USABLE_ID.fullmatch(given) else secrets.token_hex(16))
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
