"""The typed clients. Their methods are the same, and any field of a chat request can be given as a keyword."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Self, TypeVar, overload

from guiderail import exchanges
from guiderail.exchanges import Field, Prompt, PydanticModel, Reply, Schema, Source, Version
from guiderail.http import Http

M = TypeVar("M", bound=PydanticModel)
URL, REGISTRY_URL = "http://127.0.0.1:8000", "http://127.0.0.1:8081"


def server_root(url: str) -> str:
    """Strip a URL of its `/v1`, since people often give the one that OpenAI's SDK takes."""
    return url.rstrip("/").removesuffix("/v1")


class Client:
    """A blocking client for the inference API and the registry. A refusal or a failure raises `ApiError`."""

    def __init__(
        self, url: str = URL, *, registry_url: str = REGISTRY_URL, api_key: str | None = None, timeout: float = 600
    ) -> None:
        self._chat, self._registry = f"{server_root(url)}/v1/chat/completions", registry_url
        self._http = Http(api_key, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def register(self, subject: str, source: Source) -> Version:
        """Register a grammar under a subject, and return its version.

        The source is a pydantic model, a JSON Schema, or a file: `.lark`, `.guidance`, `.gbnf`, `.regex`, or else JSON
        or YAML.
        """
        url = f"{exchanges.subject_url(self._registry, subject)}/versions"
        return exchanges.version_of(self._http.call("POST", url, **exchanges.registration(source)))

    @overload
    def generate(self, prompt: Prompt, schema: type[M], *, registry: str | None = None, **fields: Any) -> Reply[M]: ...

    @overload
    def generate(
        self, prompt: Prompt, schema: Mapping[str, Any] | None = None, *, registry: str | None = None, **fields: Any
    ) -> Reply[Any]: ...

    def generate(
        self, prompt: Prompt, schema: Schema | None = None, *, registry: str | None = None, **fields: Any
    ) -> Reply[Any]:
        """Generate a reply that fits `registry` if that is given, and otherwise `schema`.

        With no schema, the reply's value is its text.
        """
        body = exchanges.chat_request(prompt, schema, registry, fields)
        return exchanges.reply_of(self._http.call("POST", self._chat, json=body), schema)

    def stream_fields(
        self, prompt: Prompt, schema: Schema | None = None, *, registry: str | None = None, **fields: Any
    ) -> Iterator[Field]:
        """Generate a reply, and yield each value inside it as soon as it is complete."""
        body = exchanges.with_field_stream(exchanges.chat_request(prompt, schema, registry, fields))
        for chunk in self._http.events(self._chat, body):
            yield from exchanges.fields_of(chunk)


class AsyncClient:
    """The same as `Client`, for asyncio."""

    def __init__(
        self, url: str = URL, *, registry_url: str = REGISTRY_URL, api_key: str | None = None, timeout: float = 600
    ) -> None:
        self._chat, self._registry = f"{server_root(url)}/v1/chat/completions", registry_url
        self._http = Http(api_key, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def register(self, subject: str, source: Source) -> Version:
        url = f"{exchanges.subject_url(self._registry, subject)}/versions"
        return exchanges.version_of(await self._http.acall("POST", url, **exchanges.registration(source)))

    @overload
    async def generate(
        self, prompt: Prompt, schema: type[M], *, registry: str | None = None, **fields: Any
    ) -> Reply[M]: ...

    @overload
    async def generate(
        self, prompt: Prompt, schema: Mapping[str, Any] | None = None, *, registry: str | None = None, **fields: Any
    ) -> Reply[Any]: ...

    async def generate(
        self, prompt: Prompt, schema: Schema | None = None, *, registry: str | None = None, **fields: Any
    ) -> Reply[Any]:
        body = exchanges.chat_request(prompt, schema, registry, fields)
        return exchanges.reply_of(await self._http.acall("POST", self._chat, json=body), schema)

    async def stream_fields(
        self, prompt: Prompt, schema: Schema | None = None, *, registry: str | None = None, **fields: Any
    ) -> AsyncIterator[Field]:
        body = exchanges.with_field_stream(exchanges.chat_request(prompt, schema, registry, fields))
        async for chunk in self._http.aevents(self._chat, body):
            for field in exchanges.fields_of(chunk):
                yield field
