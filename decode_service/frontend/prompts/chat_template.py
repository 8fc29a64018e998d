"""Applies the model's chat template, and detects from it how the model calls tools and marks its reasoning."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import Environment, TemplateError

from decode_service.engine.messages import ReasoningParams
from decode_service.frontend.constraints.output_constraints import OutputConstraints
from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.bodies import ChatBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.tools import call_format, history
from guiderail_shared.tokens.vocabulary import Vocabulary

_REASONING_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_REASONING_SHARES = {"none": 0, "minimal": 0.1, "low": 0.25, "medium": 0.5}  # Of `max_tokens`, by `reasoning_effort`.
_DEFAULT_REASONING_SHARE = 0.75
# These arguments of `apply_chat_template` could swap the template for the caller's own, or change what it returns.
_RESERVED = {"chat_template", "tokenize", "return_assistant_tokens_mask"}
_RESERVED |= {"conversation", "messages", "tools", "add_generation_prompt", "continue_final_message"}  # The request's.


class ChatTemplate:
    """Renders chat prompts. `names` has the variables, fields and roles that affect a prompt or the reasoning."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, defaults: Mapping[str, Any] | None = None) -> None:
        self._tokenizer, self._token_ids, self._defaults = tokenizer, vocabulary.named, dict(defaults or {})
        self.call_format = call_format.detect(self._apply, vocabulary)
        self._marks = next((marks for marks in _REASONING_MARKS if self._token_ids.keys() >= set(marks)), None)
        self.names = _names_in(tokenizer.chat_template)
        if self._marks:
            self.names |= {"reasoning_effort", "thinking_token_budget"}
        elif "enable_thinking" in self.names:
            self.names.add("reasoning_effort")
        self._reasoning_end: tuple[int, ...] = ()
        if self._marks:
            breaks = re.search(re.escape(self._marks[1]) + r"((?:\\n|\n)+)", str(tokenizer.chat_template))
            after = tokenizer.encode(breaks[1].replace("\\n", "\n"), add_special_tokens=False) if breaks else []
            self._reasoning_end = self._token_ids[self._marks[1]], *after
        try:
            self._has_system = "§" in self._apply([{"role": "system", "content": "§"}, {"role": "user", "content": ""}])
        except (TemplateError, TypeError, ValueError):
            self._has_system = False

    def render(self, body: ChatBody, constraints: OutputConstraints) -> str:
        """Render a request's messages as a prompt, with its tools and, if asked, its schema. Blocks."""
        if not self._tokenizer.chat_template:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        if reserved := body.chat_template_kwargs.keys() & _RESERVED:
            raise RequestError(f"chat_template_kwargs cannot set '{min(reserved)}'", "chat_template_kwargs")
        tools, native_tools = constraints.tools, None
        messages = history.messages_for(tools.call_format if tools else self.call_format, body.messages)
        if "developer" not in self.names and any(message["role"] == "developer" for message in messages):
            messages = _with_one_system_message(messages)
        if tools and tools.call_format.is_native:
            native_tools = [{"type": "function", "function": function} for function in tools.functions]
        elif tools:
            self._add_instruction(messages, history.tools_instruction(tools.functions))
        if body.schema_in_prompt:
            self._add_instruction(messages, schema_instruction(constraints))
        variables: Json = {"documents": body.documents} if body.documents else {}
        if effort := body.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        try:
            return self._apply(
                messages,
                tools=native_tools,
                add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
                **variables | body.chat_template_kwargs,
            )
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the model's chat template rejects these messages: {error}", "messages") from None

    def reasoning_params(self, body: ChatBody, text: str, max_tokens: int) -> ReasoningParams | None:
        """Return the marks and the budget of the reasoning that may follow the prompt `text`.

        Return None if the model does not reason, or if the prompt has ended its reasoning or continues a message.
        """
        if not self._marks or body.continue_final_message or text.rstrip().endswith(self._marks[1]):
            return None
        share = _REASONING_SHARES.get(body.reasoning_effort, _DEFAULT_REASONING_SHARE)
        budget = int(share * max_tokens) if body.thinking_token_budget is None else body.thinking_token_budget
        start = None if text.rstrip().endswith(self._marks[0]) else self._token_ids[self._marks[0]]
        return ReasoningParams(start, self._reasoning_end[:max_tokens], budget)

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


def _names_in(template: str | Mapping[str, str] | None) -> set[str]:
    """Return the identifiers and the strings in a template's code. A tokenizer may have several templates."""
    names = set[str]()
    for source in template.values() if isinstance(template, Mapping) else [template or ""]:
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
