"""JSON and server-sent events over HTTP, with every failure as one kind of error.

The HTTP library is imported on first use, since it would double the time of `guiderail --help`.
"""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import httpx2

Json = dict[str, Any]
_DONE = "data: [DONE]"


class ApiError(Exception):
    """A server refused or failed. `status` is None if there was no HTTP status to say so. `param` names a field."""

    def __init__(
        self, message: str, status: int | None = None, code: str | int | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Http:
    """Sends HTTP requests. As in httpx, the async form of each method has an `a` in front.

    The methods only move bytes. What a reply means is decided below, once for both.
    """

    def __init__(self, api_key: str | None, timeout: float) -> None:
        import httpx2

        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        limits, tls = httpx2.Limits(max_keepalive_connections=128), httpx2.create_ssl_context()
        self._client = httpx2.Client(headers=headers, timeout=timeout, limits=limits, verify=tls)
        self._async_client = httpx2.AsyncClient(headers=headers, timeout=timeout, limits=limits, verify=tls)

    def call(self, method: str, url: str, **request: Any) -> Any:
        """Send a request, and return the JSON of its reply. Raises `ApiError`."""
        with _reaching(url):
            response = self._client.request(method, url, **request)
        return _checked(response, response.text)

    async def acall(self, method: str, url: str, **request: Any) -> Any:
        with _reaching(url):
            response = await self._async_client.request(method, url, **request)
        return _checked(response, response.text)

    def events(self, url: str, body: Json) -> Iterator[Json]:
        """Post a request, and yield the server-sent events of its reply. Raises `ApiError`."""
        with _reaching(url), self._client.stream("POST", url, json=body) as response, _events_of(response) as read:
            for line in response.iter_lines():
                yield from read(line)
                if line == _DONE:
                    break

    async def aevents(self, url: str, body: Json) -> AsyncIterator[Json]:
        with _reaching(url):
            async with self._async_client.stream("POST", url, json=body) as response:
                with _events_of(response) as read:
                    async for line in response.aiter_lines():
                        for event in read(line):
                            yield event
                        if line == _DONE:
                            break

    def close(self) -> None:
        self._client.close()

    async def aclose(self) -> None:
        await self._async_client.aclose()


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    """Turn a failure of the connection into an `ApiError`."""
    import httpx2

    try:
        yield
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ApiError(f"cannot reach {url}: {error or type(error).__name__}") from error


def _checked(response: "httpx2.Response", text: str) -> Any:
    """Parse a reply's body, or raise the error that it holds."""
    try:
        body = json.loads(text)
    except ValueError:
        body = text
    if not response.is_success:
        raise _error(body, response.status_code)
    return body


@contextmanager
def _events_of(response: "httpx2.Response") -> Iterator[Callable[[str], Iterator[Json]]]:
    """Yield a function from each line of a stream to its events. A refusal or a cut stream is raised at the end."""
    others: list[str] = []

    def read(line: str) -> Iterator[Json]:
        if not response.is_success or line == _DONE:
            others.append(line)
        elif line.startswith("data:"):
            if "error" in (event := json.loads(line.removeprefix("data:"))):
                raise _error(event, None)
            yield event

    yield read
    _checked(response, "\n".join(others))
    if not others:
        raise ApiError("the stream ended before its reply did")


def _error(body: Any, status: int | None) -> ApiError:
    match body:
        case {"error": {"message": str(message)}}:
            return ApiError(message, status, body["error"].get("code"), body["error"].get("param"))
        case {"message": str(message)}:
            return ApiError(message, status, body.get("error_code"))
    return ApiError(f"status {status}: {str(body)[:200]}", status)
