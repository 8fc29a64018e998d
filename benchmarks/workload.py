"""What a benchmark is given: a workload, and the servers to send it to."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Case(NamedTuple):
    messages: list[dict[str, str]]
    fields: dict[str, Any]  # The right answers.


class Workload(NamedTuple):
    case: Callable[[int, int], Case]  # By its number, after so many worked examples.
    schema: Callable[[int], dict[str, Any]]  # Each variation is a different grammar with the same right answers.
    extra_body: Mapping[str, Any]  # Sent with a schema.


def server_parts(server: str) -> tuple[str, str, str]:
    """Split `NAME=URL {"more": "fields"}` in three. The name and the fields are optional."""
    address, _, extra = server.partition(" ")
    name, _, url = address.partition("=")
    return name, (url or name).rstrip("/"), extra or "{}"
