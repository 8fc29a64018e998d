"""The bodies of the chat and completion routes. The other dialects translate to these."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt

from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.parsing import FEW_KEYS, Fields, Items, Json, fresh
from decode_service.frontend.request.tools import PastCall, Tool, ToolChoice
from guiderail_shared.grammar.source import ExtraKeys, KeyOrder, Whitespace

MAX_CHOICES = 128
MAX_TOOLS = 512

Schema = dict[str, Any] | bool | str
StopText = Annotated[str, Field(max_length=1_000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Top = Annotated[int, Field(ge=0, le=20)]


def check_is_text(kind: Any) -> Any:
    """Refuse a content part whose type is not a kind of text."""
    if isinstance(kind, str) and not kind.endswith("text"):
        raise ValueError(f"content of type {kind[:40]!r} is not supported; only text is")
    return kind


class StructuredOutputs(Fields):
    """A constraint in any notation, and the options for how JSON is written. It extends vLLM's field of this name."""

    model_config = ConfigDict(extra="forbid", frozen=True)  # An unknown key here could be a constraint.

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    lark: str | None = None
    guidance: str | None = None
    gbnf: str | None = None
    structural_tag: str | Json | None = None
    registry: str | None = None
    whitespace: Whitespace | None = None
    key_order: KeyOrder | None = None
    extra_keys: ExtraKeys | None = None
    disable_any_whitespace: bool = False  # vLLM's way to ask for `spaced`.
    disable_additional_properties: bool = False


class Named(Fields):
    """The fields that OpenAI requires beside a schema. Every schema is enforced, whatever `strict` says."""

    name: Any = None
    strict: Any = None


class NamedSchema(Named):
    content: Schema = Field(alias="schema")


class ResponseFormat(Named):
    """OpenAI's way to state a constraint, extended with structural tags."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    bare_schema: Schema | None = Field(default=None, alias="schema")  # As llama.cpp and Fireworks take it.
    format: Any = None  # These three are a structural tag's.
    structures: Any = None
    triggers: Any = None


class StreamOptions(Fields):
    model_config = ConfigDict(frozen=True)  # Pydantic shares a default that it can hash, and deep-copies any other.

    include_usage: bool = False
    include_fields: bool = False
    include_tokens: bool = False


class Body(Fields):
    """The fields that every route which generates takes."""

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
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], FEW_KEYS] = fresh(dict)
    stop: StopText | Annotated[Items[StopText], Field(max_length=32)] = fresh(list)
    stop_token_ids: Items[int] = fresh(list)
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=128)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    task_kind: str | None = None
    relaxed_fields: Items[str] = fresh(list)
    tail: Literal["text"] | None = None
    on_budget: Literal["close", "close_as_stop", "cut"] = "close"
    schema_in_prompt: bool = False
    overruled_fields: bool = True
    field_confidence: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    # What vLLM, SGLang and llama.cpp call the members of `structured_outputs`.
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    json_schema: Any = None
    regex: Any = None
    ebnf: Any = None
    grammar: Any = None
    structural_tag: Any = None

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """Return the body with `defaults` in the fields that the request left out."""
        missing = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in missing}) if missing else self


class TextPart(Fields):
    type: Annotated[Literal["text"], BeforeValidator(check_is_text)]
    text: str


class Message(Fields):
    """One message of a conversation. Its other fields, such as `name`, go to the chat template."""

    role: Literal["developer", "system", "user", "assistant", "tool", "function"]
    content: str | Items[TextPart] = ""
    tool_calls: Items[PastCall] = fresh(list)
    tool_call_id: str | None = None
    reasoning: str | None = None

    @property
    def is_history(self) -> bool:
        return self.role in ("assistant", "tool", "function")

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)

    def for_template(self) -> Json:
        """Return the message as a chat template takes it, without its tool calls."""
        reasoning = dict.fromkeys(("reasoning", "reasoning_content"), self.reasoning) if self.reasoning else {}
        return {**reasoning, **self.others, "role": self.role, "content": self.text}


class Conversation(Body):
    """The fields of the routes that apply the chat template."""

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Top = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[Json, FEW_KEYS] = fresh(dict)
    documents: Items[Json] = fresh(list)
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    thinking_token_budget: int | None = Field(None, ge=0)


class ChoicesBody(Body):
    """The fields that vLLM adds to both routes whose reply is a list of choices."""

    prompt_logprobs: Top | None = None
    return_token_ids: bool = False


class ChatBody(Conversation, ChoicesBody):
    """The body of `/v1/chat/completions`."""

    messages: Items[Message] = Field(min_length=1)
    tools: Items[Tool] = fresh(list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required", "any"] | ToolChoice = "auto"


class CompletionBody(ChoicesBody):
    """The body of `/v1/completions`."""

    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Top | None = None
    echo: bool = False


def as_batch(prompts: Any) -> list[str | list[int]]:
    """Return a list of prompts, given a text, token ids, or a list of either."""
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        return [prompts]
    if len(prompts) > MAX_CHOICES:
        raise RequestError(f"a request may hold at most {MAX_CHOICES} prompts", "prompt")
    return list(prompts)
