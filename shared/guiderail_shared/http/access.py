"""Decides who may call a service: it checks API keys, and keeps other sites' pages from using a visitor's browser."""

import base64
import hashlib
import ipaddress
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from urllib.parse import urlsplit

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from guiderail_shared.http.request_log import CALLER
from guiderail_shared.runtime.fair_semaphore import CURRENT_CALLER

_READER, _WRITER = "api-key", "register-key"


@dataclass(frozen=True)
class Access:
    """A service's API keys, and the origins and host names that it accepts."""

    api_keys: Sequence[str] = field(default=(), repr=False)
    register_keys: Sequence[str] = field(default=(), repr=False)
    origins: Sequence[str] = ()  # Of the other sites that may call it from a browser.
    hosts: Sequence[str] = ()  # The names under which it answers when it has no keys.

    @cached_property
    def callers(self) -> dict[bytes, str]:
        """Each key's name, such as `api-key-1`.

        It goes by the key's hash, so a look-up's time says nothing of the key.
        """
        roles = {_READER: self.api_keys, _WRITER: self.register_keys}
        return {_hash(key): f"{role}-{place}" for role, keys in roles.items() for place, key in enumerate(keys, 1)}

    def allows_origin(self, origin: str) -> bool:
        return any(one == "*" or one.rstrip("/").lower() == origin.lower() for one in self.origins)


NO_KEYS = Access()


def protect(
    app: web.Application, access: Access, *, open_paths: Collection[str], writers: Collection[Handler] = ()
) -> None:
    """Add the checks of keys, origins and hosts to an application, with its CORS and security headers.

    `open_paths` are not checked, and `writers` are the handlers that need a register key. The application's own
    middleware shapes each refusal.
    """

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            _check_site(request, access)
            return _preflight(request)
        if request.path not in open_paths:
            _check_site(request, access)
            if access.callers:
                request[CALLER] = _caller(request, access, is_write=request.match_info.handler in writers)
                CURRENT_CALLER.set(request[CALLER])
            else:
                _check_host(request, access)
        return await handler(request)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        headers = response.headers
        headers.update({"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"})
        if response.status == 401:
            headers[hdrs.WWW_AUTHENTICATE] = "Bearer"  # For Basic, a browser would ask for the key and remember it.
        if access.origins:
            headers.add(hdrs.VARY, hdrs.ORIGIN)
        if (origin := request.headers.get(hdrs.ORIGIN, "")).isascii() and origin and access.allows_origin(origin):
            headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "X-Request-Id, Retry-After"

    app.middlewares.append(guard)
    app.on_response_prepare.append(add_headers)


def may_write(request: web.Request) -> bool:
    """Tell whether a request that `protect` has let in has a register key, or needs none."""
    return bool(request.get(CALLER, _WRITER).startswith(_WRITER))


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _check_site(request: web.Request, access: Access) -> None:
    """Refuse a request from a page of another site, unless that origin is allowed.

    A page can send a simple request with no preflight, but its browser then says where it came from.
    """
    origin, site = request.headers.get(hdrs.ORIGIN), request.headers.get("Sec-Fetch-Site")
    if origin is None:
        is_allowed = site not in ("cross-site", "same-site")
    else:
        is_own = site == "same-origin" if site else origin.partition("://")[2] == request.host
        is_allowed = is_own or access.allows_origin(origin)
    if not is_allowed:
        raise web.HTTPForbidden(text="pages of other sites may not call this server; see --allowed-origins")


def _check_host(request: web.Request, access: Access) -> None:
    """Refuse an unknown host name, against DNS rebinding.

    A site can point its own name at this address, and its pages are then of the same origin. They have no key, so only
    a server without keys needs this.
    """
    if (name := _host_name(request.headers.get(hdrs.HOST, "localhost"))) is None:
        return
    if name != "localhost" and not {"*", name} & {host.lower() for host in access.hosts}:
        raise web.HTTPForbidden(text="a server without keys answers only to its address, localhost or --allowed-hosts")


@lru_cache(maxsize=64)
def _host_name(host: str) -> str | None:
    """Return the name in a `Host` header, or None if it has an address."""
    name = ""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        ipaddress.ip_address(name)
        return None
    return name


def _caller(request: web.Request, access: Access, *, is_write: bool) -> str:
    """Return the name of a request's API key, or refuse the request."""
    scheme, _, key = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            key = base64.b64decode(key).decode().partition(":")[2]
    caller = access.callers.get(_hash(key.strip())) if scheme.lower() in ("basic", "bearer") else None
    if caller is None:
        raise web.HTTPUnauthorized(text="the API key is missing or wrong; send it as 'Authorization: Bearer KEY'")
    if is_write and not caller.startswith(_WRITER):
        raise web.HTTPForbidden(text="this key may only read; changing schemas or adapters takes a --register-key")
    return caller


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    headers = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST, PUT, DELETE",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: asked if asked.isascii() else "",
        hdrs.ACCESS_CONTROL_MAX_AGE: "600",
    }
    return web.Response(status=204, headers=headers)


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
