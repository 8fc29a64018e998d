"""What the reference benchmark needs of a workload."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Case(NamedTuple):
    messages: list[dict[str, str]]
    fields: dict[str, Any]  # The right answers.


class Workload(NamedTuple):
    case: Callable[[int, int], Case]  # By its number, after so many worked examples.
    schema: Callable[[int], dict[str, Any]]  # Each variation is a different grammar with the same right answers.
    extra_body: Mapping[str, Any]  # Sent with a schema.
