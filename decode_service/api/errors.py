"""Gives every failure an HTTP status, and OpenAI's error shape."""

import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel

from decode_service.frontend.errors import EngineDeadError, GenerationError, RequestError
from decode_service.grammars.link import RefusedError

# By a `RequestError`'s code. Any other is a 400.
_STATUSES = {"grammar_not_found": 404, "model_not_found": 404, "queue_full": 429, "compiler_unavailable": 503}
_log = logging.getLogger(__name__)


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class HttpError(RequestError):
    """A failure as a client is told of it."""

    def __init__(self, message: str, param: str | None = None, *, status: int, code: str | None = None) -> None:
        super().__init__(message, param, code=code)
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_http_error(error: Exception, request: web.Request) -> HttpError:
    """Translate whatever a route raised. An error that nothing foresaw is logged, and its text is kept back."""
    match error:
        case HttpError():
            return error
        case RequestError():
            return HttpError(str(error), error.param, status=_STATUSES.get(error.code or "", 400), code=error.code)
        case RefusedError():
            return as_http_error(RequestError.of_refusal(error), request)
        case GenerationError():
            return HttpError(str(error), status=503 if isinstance(error, EngineDeadError) else 500)
        case web.HTTPError():
            return HttpError(error.text or error.reason, status=error.status)
        case web.RequestPayloadError():
            return HttpError("the body does not match its Content-Encoding or its length", status=400)
    _log.error("%s %s failed", request.method, request.path, exc_info=error)
    return HttpError("the server failed; its log has the cause", status=500)


@web.middleware
async def as_openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        failure = as_http_error(error, request)
    headers = {"Retry-After": "1"} if failure.status == 429 else None
    return web.json_response(failure.body(), status=failure.status, headers=headers)
