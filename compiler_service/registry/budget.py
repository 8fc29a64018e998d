"""Defines a subject's width budget: limits on the width report of each new version."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from guiderail_shared.grammar.source import FrozenModel


class Budget(FrozenModel):
    """Limits on the figures of a width report."""

    max_states: int | None = Field(None, ge=1, le=2**53)
    max_snapshot_bytes: int | None = Field(None, ge=1, le=2**53)
    max_wide: int | None = Field(None, ge=0, le=2**53)
    min_forced_share: float | None = Field(None, ge=0, le=1)

    def excesses(self, report: Mapping[str, Any]) -> list[str]:
        """List the limits that a report is past, followed by advice on up to three wide places if there are any."""
        sizes = {"states": report["states"], "snapshot_bytes": report["snapshot_bytes"], "wide": len(report["wide"])}
        found = [
            f"{name} is {size}, and max_{name} is {most}"
            for name, size in sizes.items()
            if (most := getattr(self, f"max_{name}")) is not None and size > most
        ]
        if report["forced_share"] < (self.min_forced_share or 0):
            found.append(
                f"forced_share is {report['forced_share']:.3g}, and min_forced_share is {self.min_forced_share}"
            )
        advice = [f"{one['message']} (at {one['place']})" for one in report["wide"][:3]]
        return found and found + advice
