"""The bodies of the registry's requests. Unknown fields are ignored in those that Confluent's clients send."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator

from compiler_service.sources import SchemaType
from shared.plan import ExtraKeys, KeyOrder, Value, Whitespace

Level = Literal["NONE", "BACKWARD", "BACKWARD_TRANSITIVE", "FORWARD", "FORWARD_TRANSITIVE", "FULL", "FULL_TRANSITIVE"]


class ErrorBody(BaseModel):
    model_config = ConfigDict(extra="allow")
    error_code: int
    message: str


class Reference(BaseModel):
    name: str = Field(min_length=1, max_length=2_000, pattern=r"^[^\x00-\x1f]*$")
    subject: str
    version: StrictInt


class SchemaBody(BaseModel):
    content: Any = Field(alias="schema")
    schema_type: SchemaType | None = Field(None, alias="schemaType")
    references: list[Reference] | None = Field(None, max_length=1_000, fail_fast=True)


class Registration(SchemaBody):
    """Confluent's imports and data contracts are refused, since ignoring them would lose what the caller meant."""

    id: Any = None
    version: Any = None
    metadata: Any = None
    rule_set: Any = Field(None, alias="ruleSet")


class Check(Value):
    text: str | None = Field(None, max_length=1 << 20)
    samples: int = Field(0, ge=0, le=32)
    seed: int = 0
    whitespace: Whitespace | None = None
    key_order: KeyOrder | None = None
    extra_keys: ExtraKeys | None = None

    def style(self) -> dict[str, Any]:
        return self.model_dump(include={"whitespace", "key_order", "extra_keys"})


class SchemaCheck(SchemaBody, Check):
    pass


class Config(BaseModel):
    compatibility: Level

    @field_validator("compatibility", mode="before")
    @classmethod
    def _any_case(cls, level: Any) -> Any:
        return level.upper() if isinstance(level, str) else level


class Labelling(Value):
    version: StrictInt | str


class Budget(Value):
    """Limits on the figures of a width report."""

    max_states: int | None = Field(None, ge=1, le=2**53)
    max_snapshot_bytes: int | None = Field(None, ge=1, le=2**53)
    max_wide: int | None = Field(None, ge=0, le=2**53)
    min_forced_share: float | None = Field(None, ge=0, le=1)

    def excesses(self, report: Mapping[str, Any]) -> list[str]:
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
