"""What a route needs of a dialect."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from decode_service.api.errors import HttpError
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.served_model import ServedModel


class Dialect(Protocol):
    """One request in it. Reading the request blocks."""

    asks: Sequence[GenerationRequest]

    def __init__(self, backend: ServedModel, fields: Json) -> None: ...

    def whole(self, generation: Generation, choices: list[ChoiceDelta]) -> Any: ...

    def events(self, generation: Generation) -> AsyncGenerator[Json]: ...

    def failure(self, error: HttpError) -> Json:
        """The event that ends a stream which cannot go on."""
