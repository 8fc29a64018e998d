"""Gives every failure an HTTP status, and OpenAI's error shape."""

import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel

from decode_service.frontend.errors import RequestError
from decode_service.grammars.link import RefusedError
from decode_service.processes.errors import EngineDeadError, GenerationError

# By a `RequestError`'s code. Any other is a 400.
_STATUSES = {
    "not_allowed": 403,
    "grammar_not_found": 404,
    "model_not_found": 404,
    "queue_full": 429,
    "compiler_unavailable": 503,
}
_log = logging.getLogger(__name__)


class Problem(BaseModel):
    """What went wrong, in OpenAI's shape. `param` names the field at fault."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """The body of every error response."""

    error: Problem


class HttpError(RequestError):
    """A failure as the client sees it: a message with an HTTP status."""

    def __init__(self, message: str, param: str | None = None, *, status: int, code: str | None = None) -> None:
        super().__init__(message, param, code=code)
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_http_error(error: Exception, http_request: web.Request) -> HttpError:
    """Translate whatever a route raised. An unexpected error is logged, and its text is hidden from the client."""
    if expected := as_expected_error(error):
        return expected
    _log.error("%s %s failed", http_request.method, http_request.path, exc_info=error)
    return HttpError("the server failed; its log has the cause", status=500)


def as_expected_error(error: Exception) -> HttpError | None:
    """Translate a refusal or a failure of the engine. Return None for any other error, which is a bug."""
    match error:
        case HttpError():
            return error
        case RequestError():
            return HttpError(str(error), error.param, status=_STATUSES.get(error.code or "", 400), code=error.code)
        case RefusedError():
            return as_expected_error(RequestError.of_refusal(error))
        case GenerationError():
            return HttpError(str(error), status=503 if isinstance(error, EngineDeadError) else 500)
        case web.HTTPError():
            return HttpError(error.text or error.reason, status=error.status)
        case web.RequestPayloadError():
            return HttpError("the body does not match its Content-Encoding or its length", status=400)
    return None


@web.middleware
async def as_openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer any exception from a route with an error body in OpenAI's shape."""
    try:
        return await handler(request)
    except Exception as error:
        return _response_to(as_http_error(error, request))  # In a variable, the error would keep a large body alive.


def _response_to(error: HttpError) -> web.Response:
    headers = {"Retry-After": "1"} if error.status == 429 else None
    return web.json_response(error.body(), status=error.status, headers=headers)
