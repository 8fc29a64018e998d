"""What a route needs of a dialect."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from decode_service.api.choice import Delta
from decode_service.api.errors import ApiError
from decode_service.api.generation import Generation
from decode_service.api.parsing import Json
from decode_service.api.preparation import Ask, Backend


class Dialect(Protocol):
    """One request in it. Reading the request blocks."""

    asks: Sequence[Ask]

    def __init__(self, backend: Backend, fields: Json) -> None: ...

    def whole(self, generation: Generation, choices: list[Delta]) -> Any: ...

    def events(self, generation: Generation) -> AsyncGenerator[Json]: ...

    def failure(self, error: ApiError) -> Json:
        """The event that ends a stream which cannot go on."""
