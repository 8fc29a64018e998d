"""The bodies of the chat and completion routes. The other dialects translate to these."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StrictInt

from decode_service.api.errors import ApiError
from decode_service.api.parsing import FEW_KEYS, Fields, Items
from decode_service.api.tools.bodies import PastCall, Tool, ToolChoice
from shared.plan import ExtraKeys, KeyOrder, Whitespace

MAX_CHOICES = 128
_MAX_TOOLS = 512

Schema = dict[str, Any] | bool | str
StopText = Annotated[str, Field(max_length=1_000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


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
    disable_any_whitespace: bool = False  # vLLM's way to ask for `spaced`.
    disable_additional_properties: bool = False


class NamedSchema(Fields):
    content: Schema = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: Schema | None = Field(default=None, alias="schema")  # As llama.cpp and Fireworks take it.


class StreamOptions(Fields):
    include_usage: bool = False
    include_fields: bool = False
    include_tokens: bool = False


class Body(Fields):
    """What every route that generates takes."""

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
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], FEW_KEYS] = {}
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
    schema_in_prompt: bool = False
    overruled_fields: bool = True

    @property
    def others(self) -> dict[str, Any]:
        """The fields that this class does not name."""
        return self.model_extra or {}

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """A copy in which these values stand wherever the request gave none."""
        return self.model_copy(update={name: defaults[name] for name in defaults.keys() - self.model_fields_set})


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # Templates read such fields as `name`.

    role: Literal["developer", "system", "user", "assistant", "tool", "function"]
    content: str | Items[TextPart] = ""
    tool_calls: Items[PastCall] = []
    tool_call_id: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)

    def for_template(self) -> dict[str, Any]:
        thoughts = {"reasoning_content": self.reasoning} if self.reasoning else {}
        role = self.role.replace("developer", "system")
        return {**thoughts, **(self.model_extra or {}), "role": role, "content": self.text}


class ChatBody(Body):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[dict[str, bool | int | str], FEW_KEYS] = {}
    tools: Items[Tool] = Field([], max_length=_MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required", "any"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    thinking_token_budget: int | None = Field(None, ge=0)


class CompletionBody(Body):
    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False


def as_batch(prompts: Any) -> list[str | list[int]]:
    """Of a text, token ids, or a list of either."""
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        return [prompts]
    if len(prompts) > MAX_CHOICES:
        raise ApiError(f"a request may hold at most {MAX_CHOICES} prompts", "prompt")
    return list(prompts)
