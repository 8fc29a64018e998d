"""Defines the bodies of the registry's requests. Unknown fields are ignored in those that Confluent's clients send.

A class's docstring is published in `/openapi.json`, as its description.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator

from compiler_service.frontends.sources import SchemaType
from compiler_service.registry.registrar import Reference
from guiderail_shared.grammar.source import ExtraKeys, FrozenModel, KeyOrder, Whitespace

Level = Literal["NONE", "BACKWARD", "BACKWARD_TRANSITIVE", "FORWARD", "FORWARD_TRANSITIVE", "FULL", "FULL_TRANSITIVE"]


class ErrorBody(BaseModel):
    model_config = ConfigDict(extra="allow")
    error_code: int
    message: str


class SchemaBody(BaseModel):
    content: Any = Field(alias="schema")
    schema_type: SchemaType | None = Field(None, alias="schemaType")
    references: list[Reference] | None = Field(None, max_length=1_000, fail_fast=True)


class Registration(SchemaBody):
    """A schema to register. Confluent's imports and data contracts are refused, not ignored."""

    id: Any = None
    version: Any = None
    metadata: Any = None
    rule_set: Any = Field(None, alias="ruleSet")


class Check(FrozenModel):
    text: str | None = Field(None, max_length=1 << 20)
    samples: int = Field(0, ge=0, le=32)
    seed: int = 0
    whitespace: Whitespace | None = None
    key_order: KeyOrder | None = None
    extra_keys: ExtraKeys | None = None

    def style(self) -> dict[str, Any]:
        """Return the compile options of the check, with None for each that it leaves out."""
        return self.model_dump(include={"whitespace", "key_order", "extra_keys"})


class SchemaCheck(SchemaBody, Check):
    pass


class Config(BaseModel):
    compatibility: Level

    @field_validator("compatibility", mode="before")
    @classmethod
    def _any_case(cls, level: Any) -> Any:
        return level.upper() if isinstance(level, str) else level


class Labelling(FrozenModel):
    version: StrictInt | str
