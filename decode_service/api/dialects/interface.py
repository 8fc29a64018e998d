"""The interface between the route that generates and each wire format."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from decode_service.api.errors import HttpError
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.served_model import ServedModel


class Dialect(Protocol):
    """Translates one HTTP request to `requests`, and their output back. The constructor validates, and blocks."""

    requests: Sequence[GenerationRequest]

    def __init__(self, model: ServedModel, fields: Json) -> None: ...

    def full_response(self, generation: Generation, choices: list[ChoiceDelta]) -> Any:
        """Build the body of a response that is not streamed, from the finished choices."""

    def first_events(self, generation: Generation) -> Iterable[Json]:
        """Yield the events that open a streamed response."""

    def events(self, generation: Generation, delta: ChoiceDelta) -> Iterable[Json]:
        """Yield the events that report a delta and, after the generation's last, those that end the stream."""

    def error_event(self, error: HttpError) -> Json:
        """Build the event that ends a stream which has failed."""
