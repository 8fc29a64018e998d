"""Request bodies. A null is an absent field. An unknown field is ignored, since routers add their own."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

from decode_service.api.errors import ApiError
from shared.plan import ExtraKeys, KeyOrder, Whitespace
from shared.validation import describe, parse_json

MAX_CHOICES = 128
_MAX_KEYS = 4_096


def _few_keys(data: Any) -> Any:
    if isinstance(data, dict) and len(data) > _MAX_KEYS:
        raise ValueError(f"an object may have at most {_MAX_KEYS} keys")
    return data


# An error for each of a million bad entries would take seconds to build, and hold up every other request.
_Entry = TypeVar("_Entry")
Items = Annotated[list[_Entry], Field(fail_fast=True)]
_FEW_KEYS = BeforeValidator(_few_keys)

Schema = dict[str, Any] | bool | str
StopText = Annotated[str, Field(max_length=1_000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in _few_keys(data).items() if value is not None}


class StructuredOutputs(Fields):
    model_config = ConfigDict(extra="forbid")  # An unknown key here could be a constraint.

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    lark: str | None = None
    gbnf: str | None = None
    registry: str | None = None
    whitespace: Whitespace | None = None
    key_order: KeyOrder | None = None
    extra_keys: ExtraKeys | None = None


class NamedSchema(Fields):
    content: Schema = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: Schema | None = Field(default=None, alias="schema")  # As llama.cpp and Fireworks take it.


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Fields):
    """What both routes take."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1, ge=0, le=100)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], _FEW_KEYS] = {}
    stop: StopText | Annotated[Items[StopText], Field(max_length=32)] = []
    stop_token_ids: Items[int] = []
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=128)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    task_kind: str | None = None
    relaxed_fields: Items[str] = []
    tail: Literal["text"] | None = None
    on_budget: Literal["close", "close_as_stop", "cut"] = "close"

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = parse_json(data)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError("the body must be a JSON object")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            param, message = describe(error)
            raise ApiError(message, param) from None

    @property
    def others(self) -> dict[str, Any]:
        """The fields that this class does not name."""
        return self.model_extra or {}


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # Templates read such fields as `name` and `tool_calls`.

    role: Literal["developer", "system", "user", "assistant", "tool", "function"]
    content: str | Items[TextPart] = ""

    def for_template(self) -> dict[str, Any]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {**(self.model_extra or {}), "role": self.role.replace("developer", "system"), "content": text}


class ChatBody(Body):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[dict[str, bool | int | str], _FEW_KEYS] = {}


class CompletionBody(Body):
    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    def prompts(self) -> list[str | list[int]]:
        prompts: Any = self.prompt
        return [prompts] if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int) else list(prompts)
