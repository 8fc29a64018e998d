"""Every failure, in OpenAI's error shape."""

import logging
from typing import Any, Self

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel

from decode_service.grammars.link import RefusedError

_REFUSALS = {"invalid_grammar": 400, "grammar_not_found": 404, "compiler_unavailable": 503}
_log = logging.getLogger(__name__)


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def of_refusal(cls, error: RefusedError, context: str = "", param: str | None = None) -> Self:
        return cls(f"{context}{error}", param, status=_REFUSALS[error.reason], code=error.reason)

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, advice: str = "") -> ApiError:
    """For a field that would change the reply, and so must not be ignored."""
    return ApiError(f"{param} is not supported{advice and ': '}{advice}", param, code="unsupported_parameter")


def as_api_error(error: Exception, request: web.Request) -> ApiError:
    match error:
        case ApiError():
            return error
        case RefusedError():
            return ApiError.of_refusal(error)
        case web.HTTPError():
            return ApiError(error.text or error.reason, status=error.status)
        case web.RequestPayloadError():
            return ApiError("the body does not match its Content-Encoding or its length")
    _log.error("%s %s failed", request.method, request.path, exc_info=error)
    return ApiError("the server failed; its log has the cause", status=500)


@web.middleware
async def as_openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        failure = as_api_error(error, request)
    headers = {"Retry-After": "1"} if failure.status == 429 else None
    return web.json_response(failure.body(), status=failure.status, headers=headers)
