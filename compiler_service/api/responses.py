"""Writes every reply and every failure in Confluent's shapes."""

import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from sqlalchemy import exc

from compiler_service.errors import GrammarError
from compiler_service.registry.database import cause_of
from compiler_service.registry.errors import Code, RegistryError
from compiler_service.registry.registrar import IncompatibleError
from compiler_service.workers.pool import WorkerLostError

MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_ACCESS_CODES = {401: 40101, 403: 40301}
_log = logging.getLogger(__name__)


def reply(body: object, status: int = 200) -> web.Response:
    return web.json_response(body, status=status, content_type=MEDIA_TYPE)


@web.middleware
async def as_confluent_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn whatever a handler raises into a reply with an `error_code` and a `message`."""
    code: int
    details: dict[str, Any] = {}
    try:
        return await handler(request)
    except RegistryError as error:
        code, message = error.code, str(error)
        details = {"witnesses": error.witnesses} if isinstance(error, IncompatibleError) else {}
    except GrammarError as error:
        code, message = Code.INVALID_SCHEMA, str(error)
        details = {name: at for name in ("pointer", "line", "column") if (at := getattr(error, name)) is not None}
    except web.HTTPError as error:
        code, message = _ACCESS_CODES.get(error.status, error.status), error.text or error.reason
        if isinstance(error, web.HTTPMethodNotAllowed):
            response = reply({"error_code": code, "message": message}, code)
            response.headers["Allow"] = error.headers["Allow"]
            return response
    except web.RequestPayloadError:
        code, message = Code.BAD_REQUEST, "the body does not match its Content-Encoding or its length"
    except WorkerLostError as error:
        code, message = Code.STORE, f"{error}; try again"
    except (exc.OperationalError, exc.InterfaceError, exc.TimeoutError) as error:
        _log.error("the database failed: %s", cause_of(error))
        code = Code.TIMEOUT if isinstance(error, exc.TimeoutError) else Code.STORE
        message = "the registry's database does not answer"
    except Exception:
        _log.exception("%s %s failed", request.method, request.path)
        code, message = Code.STORE, "the registry failed; its log has the cause"
    return reply({"error_code": code, "message": message, **details}, int(str(code)[:3]))
