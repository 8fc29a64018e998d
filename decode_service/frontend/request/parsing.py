"""Parses and validates bodies. A null is an absent field. An unknown field is kept, for `unread.py` to account for."""

from collections.abc import Callable
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from decode_service.frontend.errors import RequestError
from guiderail_shared.runtime.validation import describe, parse_json

_MAX_KEYS = 4_096


def _few_keys(data: Any) -> Any:
    if isinstance(data, dict) and len(data) > _MAX_KEYS:
        raise ValueError(f"an object may have at most {_MAX_KEYS} keys")
    return data


# An error for each of a million bad entries would take seconds to build, and hold up every other request.
_Entry = TypeVar("_Entry")
Items = Annotated[list[_Entry], Field(fail_fast=True)]
FEW_KEYS = BeforeValidator(_few_keys)

Json = dict[str, Any]


def fresh(make: Callable[[], Any], **limits: Any) -> Any:
    """Declare a field whose default is a new empty list or dict. Pydantic would deep-copy a literal for each body."""
    return Field(default_factory=make, json_schema_extra={"default": make()}, **limits)


def read_object(data: bytes | bytearray) -> Json:
    try:
        fields = parse_json(data)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields


class Fields(BaseModel):
    """The base of every object in a body. It drops nulls, and keeps unknown fields."""

    model_config = ConfigDict(extra="allow")

    @property
    def others(self) -> Json:
        """The fields that this class does not name."""
        return self.model_extra or {}

    @property
    def is_history(self) -> bool:
        """Whether it repeats what a model or a tool said. A schema in such an object asks for nothing."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict) or None not in _few_keys(data).values():
            return data
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def of(cls, fields: Json, within: str = "") -> Self:
        """Validate a body, or the object in its field `within`."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            param, message = describe(error)
            if within:
                param, message = (
                    (f"{within}.{param}", f"{within}.{message}") if param else (within, f"{within}: {message}")
                )
            raise RequestError(message, param) from None
