"""Applies the model's chat template, and detects from it how the model calls tools and marks its reasoning."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from jinja2 import Environment, TemplateError

from decode_service.frontend.constraints.output_constraints import OutputConstraints
from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.reasoning_marks import Reasoning, find_marks
from decode_service.frontend.request.bodies import ChatBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.tools import detection, history
from guiderail_shared.tokens.vocabulary import Vocabulary

# These arguments of `apply_chat_template` could swap the template for the caller's own, or change what it returns.
_RESERVED = {"chat_template", "tokenize", "return_assistant_tokens_mask"}
_RESERVED |= {"conversation", "messages", "tools", "add_generation_prompt", "continue_final_message"}  # The request's.
_PROBE = [{"role": "user", "content": "§"}]


class TemplateOptions(NamedTuple):
    """What the command line says of the template. An empty name leaves a format to be detected."""

    variables: Mapping[str, Any] = {}  # For a request that does not set them.
    tool_call_parser: str = ""
    reasoning_parser: str = ""


NO_OPTIONS = TemplateOptions()


class ChatTemplate:
    """Renders chat prompts.

    `names` has the variables, fields and roles that affect a prompt or the reasoning. `warnings` are for the log.
    """

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, options: TemplateOptions = NO_OPTIONS) -> None:
        self._tokenizer, self._defaults = tokenizer, dict(options.variables)
        given = tokenizer.chat_template
        sources = list(given.values()) if isinstance(given, Mapping) else [given or ""]
        source, self.names = "\n".join(sources), _names_in(sources)
        self.call_format, warning = detection.detect(self._apply, source, vocabulary, options.tool_call_parser)
        self.warnings = [warning] if warning else []
        self._shows_references = detection.shows_references(self._apply)
        self.reasoning = None
        if marks := find_marks(options.reasoning_parser, source, vocabulary):
            self.reasoning = Reasoning(marks, self._apply, source, partial(tokenizer.encode, add_special_tokens=False))
            self.names |= {"reasoning_effort", "thinking_token_budget"}
        elif options.reasoning_parser not in ("", "hf", "none"):
            self.warnings.append(
                f"the model has no tokens for the marks of --reasoning-parser {options.reasoning_parser}"
            )
        if "enable_thinking" in self.names:
            self.names.add("reasoning_effort")
        try:
            self._has_system = "§" in self._apply([{"role": "system", "content": "§"}, {"role": "user", "content": ""}])
        except (TemplateError, TypeError, ValueError):
            self._has_system = False
        try:
            self._turn_end = self._apply(_PROBE).partition("§")[2]
        except (TemplateError, TypeError, ValueError):
            self._turn_end = ""

    @property
    def formats(self) -> dict[str, str]:
        """The names of the formats that are in use, by the flags that override them."""
        reasoning = self.reasoning.marks.name if self.reasoning else "none"
        return {"tool_call_parser": self.call_format.name, "reasoning_parser": reasoning}

    def render(self, body: ChatBody, constraints: OutputConstraints) -> str:
        """Render a request's messages as a prompt, with its tools and, if asked, its schema. Blocks."""
        if not self._tokenizer.chat_template:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        if reserved := body.chat_template_kwargs.keys() & _RESERVED:
            raise RequestError(f"chat_template_kwargs cannot set '{min(reserved)}'", "chat_template_kwargs")
        tools = constraints.tools
        if tools and tools.call_format.channels and body.continue_final_message:
            raise RequestError("this model cannot call a tool in a message that has begun", "continue_final_message")
        try:
            messages = history.messages_for(tools.call_format if tools else self.call_format, body.messages)
        except RecursionError:
            raise RequestError("the arguments of a call are past the limit on nesting", "messages") from None
        if "developer" not in self.names and any(message["role"] == "developer" for message in messages):
            messages = _with_one_system_message(messages)
        text = None
        if tools and tools.call_format.template.shows_tools:
            native = [{"type": "function", "function": function} for function in tools.functions]
            left_out = "" if self._shows_references else history.schemas_instruction(tools.functions)
            with suppress(RequestError):  # Some templates fail on a valid schema, such as one with a null `default`.
                text = self._prompt(body, constraints, messages, left_out, native)
        if text is None:
            offer = history.tools_instruction(tools.call_format, tools.functions) if tools else ""
            text = self._prompt(body, constraints, messages, offer, None)
        return text + self.reasoning.prompt_ending(text, body, constraints) if self.reasoning else text

    def _prompt(
        self, body: ChatBody, constraints: OutputConstraints, messages: list[Json], offer: str, tools: list[Json] | None
    ) -> str:
        """Apply the template to messages, after adding any `offer` of tools and the schema that was asked for."""
        messages = [dict(messages[0]), *messages[1:]]
        if offer:
            self._add_instruction(messages, offer)
        if body.schema_in_prompt:
            self._add_instruction(messages, schema_instruction(constraints))
        opens_turn, variables = body.add_generation_prompt and not body.continue_final_message, self._variables(body)
        try:
            text = self._apply(
                messages,
                tools=tools,
                add_generation_prompt=opens_turn,
                continue_final_message=body.continue_final_message,
                **variables,
            )
            return self._reopened(text, variables) if opens_turn and messages[-1]["role"] == "tool" else text
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the model's chat template rejects these messages: {error}", "messages") from None

    def _reopened(self, text: str, variables: Json) -> str:
        """Open the model's turn if a prompt ends between turns, as Gemma 4's does after results of calls with text."""
        if not (self._turn_end.strip() and text.endswith(self._turn_end)):
            return text
        return text + self._apply(_PROBE, add_generation_prompt=True, **variables).partition(f"§{self._turn_end}")[2]

    def _variables(self, body: ChatBody) -> Json:
        variables: Json = {"documents": body.documents} if body.documents else {}
        if effort := body.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if effort and self.reasoning:
            # DeepSeek's switch. Granite's has the same name, but its thoughts are not marked.
            variables["thinking"] = effort != "none"
            if self.reasoning.marks.answer_header and effort in ("none", "minimal"):  # gpt-oss knows none below "low".
                variables["reasoning_effort"] = "low"
        return variables | body.chat_template_kwargs

    def _apply(self, messages: list[Json], **options: Any) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **self._defaults | options))

    def _add_instruction(self, messages: list[Json], text: str) -> None:
        """Put an instruction at the start, where the prefix cache can reuse it for every conversation."""
        first = messages[0]
        if first["role"] in ("system", "developer"):
            first["content"] += f"\n\n{text}"
        elif self._has_system:
            messages.insert(0, {"role": "system", "content": text})
        else:
            first["content"] = f"{text}\n\n{first['content']}"


def _names_in(sources: list[str]) -> set[str]:
    """Return the identifiers and the strings in a template's code. A tokenizer may have several templates."""
    names = set[str]()
    for source in sources:
        with suppress(TemplateError):  # Each request is told what is wrong with it.
            names.update(text.strip("'\"") for _, kind, text in Environment().lex(source) if kind in ("name", "string"))
    return names


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """Join the system's and the developer's messages at the start. Many templates drop or refuse any later one."""
    roles = ("system", "developer")
    instructions = [message for message in messages if message["role"] in roles]
    joined = {"role": "system", "content": "\n\n".join(filter(None, (one["content"] for one in instructions)))}
    return [instructions[0] | joined, *(message for message in messages if message["role"] not in roles)]


def schema_instruction(constraints: OutputConstraints) -> str:
    """Write the instruction that shows the model its schema or grammar, for `schema_in_prompt`."""
    assert constraints.answer
    kind = "JSON that fits this schema" if constraints.answer.is_json else "text that matches this grammar"
    return f"Answer with {kind}:\n{constraints.answer.preface.shown}"
