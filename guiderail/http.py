"""JSON and server-sent events over HTTP, with every failure as one kind of error.

The HTTP library is imported on first use, since it would double the time of `guiderail --help`.
"""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import httpx2

Json = dict[str, Any]


class ApiError(Exception):
    """A server refused or failed. `status` is None if there was no HTTP status to say so. `param` names a field."""

    def __init__(
        self, message: str, status: int | None = None, code: str | int | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Http:
    def __init__(self, api_key: str | None, timeout: float) -> None:
        import httpx2

        self._client = httpx2.Client(**_settings(api_key, timeout))

    def close(self) -> None:
        self._client.close()

    def call(self, method: str, url: str, **request: Any) -> Any:
        with _reaching(url):
            return _checked(self._client.request(method, url, **request))

    def events(self, url: str, body: Json) -> Iterator[Json]:
        with _reaching(url), self._client.stream("POST", url, json=body) as response:
            if not response.is_success:
                response.read()
                _checked(response)
            for line in response.iter_lines():
                if line == _DONE:
                    return
                yield from _event(line)
        raise ApiError(_CUT)


class AsyncHttp:
    def __init__(self, api_key: str | None, timeout: float) -> None:
        import httpx2

        self._client = httpx2.AsyncClient(**_settings(api_key, timeout))

    async def close(self) -> None:
        await self._client.aclose()

    async def call(self, method: str, url: str, **request: Any) -> Any:
        with _reaching(url):
            return _checked(await self._client.request(method, url, **request))

    async def events(self, url: str, body: Json) -> AsyncIterator[Json]:
        with _reaching(url):
            async with self._client.stream("POST", url, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    _checked(response)
                async for line in response.aiter_lines():
                    if line == _DONE:
                        return
                    for event in _event(line):
                        yield event
        raise ApiError(_CUT)


_DONE, _CUT = "data: [DONE]", "the stream ended before its reply did"


def _settings(api_key: str | None, timeout: float) -> Json:
    import httpx2

    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return {"headers": headers, "timeout": timeout, "limits": httpx2.Limits(max_keepalive_connections=128)}


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    import httpx2

    try:
        yield
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ApiError(f"cannot reach {url}: {error or type(error).__name__}") from error


def _checked(response: "httpx2.Response") -> Any:
    try:
        body = response.json()
    except ValueError:
        body = response.text
    if not response.is_success:
        raise _error(body, response.status_code)
    return body


def _event(line: str) -> Iterator[Json]:
    if line.startswith("data:"):
        if "error" in (event := json.loads(line.removeprefix("data:"))):
            raise _error(event, None)
        yield event


def _error(body: Any, status: int | None) -> ApiError:
    match body:
        case {"error": {"message": str(message)}}:
            return ApiError(message, status, body["error"].get("code"), body["error"].get("param"))
        case {"message": str(message)}:
            return ApiError(message, status, body.get("error_code"))
    return ApiError(f"status {status}: {str(body)[:200]}", status)
