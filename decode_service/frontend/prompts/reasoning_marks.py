"""Finds the marks around a model's thoughts, and tells the engine of them for each prompt.

Where every reply of a model begins with the same text before its thought, that text ends the prompt instead. For GLM
it is a line break. For gpt-oss it is the header of the analysis channel, whose first token an answer would share.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from jinja2 import TemplateError

from decode_service.engine.messages import ReasoningParams
from decode_service.frontend.constraints.output_constraints import OutputConstraints
from decode_service.frontend.request.bodies import ChatBody
from decode_service.frontend.tools.detection import Render
from guiderail_shared.tokens.vocabulary import Vocabulary

_SHARES = {"none": 0, "minimal": 0.1, "low": 0.25, "medium": 0.5}  # Of `max_tokens`, by `reasoning_effort`.
_DEFAULT_SHARE = 0.75


class Marks(NamedTuple):
    """The tokens that start and end a thought, each with the text that always follows it."""

    name: str
    start: str
    end: str
    after_start: str = ""
    after_end: str = ""
    answer_header: str = ""  # What an answer starts with, in a model that has channels.


_THINK = Marks("think", "<think>", "</think>")
_OTHERS = (
    Marks("mistral", "[THINK]", "[/THINK]"),
    Marks("seed_oss", "<seed:think>", "</seed:think>"),
    Marks("gemma4", "<|channel>", "<channel|>", "thought\n"),
    Marks(
        "openai_gptoss",
        "<|channel|>",
        "<|end|>",
        "analysis<|message|>",
        "<|start|>assistant",
        "<|channel|>final<|message|>",
    ),
)
_THINKERS = re.compile(
    r"think|deepseek_\w+|ernie45|glm4\d|holo2|kimi_k2|mimo|minimax_m2\w*|nemotron_v3|olmo3|qwen3|step3\w*"
)


def marks_named(name: str) -> tuple[Marks, ...]:
    """Return the marks that a value of vLLM's `--reasoning-parser` may stand for. Raises `ValueError` if unknown."""
    if name in ("", "hf"):
        return _THINK, *_OTHERS
    found = (_THINK,) if _THINKERS.fullmatch(name) else tuple(marks for marks in _OTHERS if marks.name == name)
    if not found and name != "none":
        raise ValueError(f"use qwen3 or deepseek_r1 for <think>, {', '.join(one.name for one in _OTHERS)}, or none")
    return found


class Reasoning:
    """How one model thinks. `source` is the text of its chat template."""

    def __init__(self, marks: Marks, render: Render, source: str, encode: Callable[[str], list[int]]) -> None:
        self.marks, self._encode = marks, encode
        self._lead, breaks = _whitespace_around(marks, render)
        if found := re.search(re.escape(marks.end) + r"((?:\\n|\n)+)", source):
            breaks = found[1].replace("\\n", "\n")
        self._start, self._end = encode(marks.start)[-1], encode(marks.end)[-1]
        self._after_start, self._header = self._tokens(marks.after_start), self._tokens(marks.answer_header)
        self._after_end = self._tokens(marks.after_end or breaks)

    def prompt_ending(self, text: str, body: ChatBody, constraints: OutputConstraints) -> str:
        """Return what to add to a rendered prompt, so that the reply begins at its thought or at its answer."""
        marks = self.marks
        if not body.add_generation_prompt or body.continue_final_message or self._is_in_grammar(constraints):
            return ""
        if not marks.answer_header:
            return "" if self._is_open(text) or self._is_over(text) else self._lead
        if not text.endswith(marks.after_end):
            return ""
        if body.reasoning_effort != "none":
            return marks.start + marks.after_start
        return "" if _has_headers(constraints) else marks.answer_header

    def params(
        self, text: str, body: ChatBody, constraints: OutputConstraints, max_tokens: int
    ) -> ReasoningParams | None:
        """Return the marks and the budget of the thought that may follow the prompt `text`, or None if none can."""
        if body.continue_final_message or self._is_over(text) or self._is_in_grammar(constraints):
            return None
        if self.marks.answer_header and not self._is_open(text):
            return None
        share = _SHARES.get(body.reasoning_effort, _DEFAULT_SHARE)
        budget = int(share * max_tokens) if body.thinking_token_budget is None else body.thinking_token_budget
        ending = (self._end, *self._after_end, *(() if _has_headers(constraints) else self._header))[:max_tokens]
        if self._is_open(text):
            return ReasoningParams(None, ending, budget)
        return ReasoningParams(self._start, ending, budget, self._after_start)

    def _is_open(self, text: str) -> bool:
        return text.rstrip().endswith((self.marks.start + self.marks.after_start).rstrip())

    def _is_over(self, text: str) -> bool:
        return text.rstrip().endswith(self.marks.end)

    def _is_in_grammar(self, constraints: OutputConstraints) -> bool:
        """Tell whether the request's own grammar shapes the thought, or writes the channels."""
        if self.marks.answer_header and not constraints.tools and constraints.requires_token(self._start):
            return True
        return constraints.requires_token(self._end)

    def _tokens(self, text: str) -> tuple[int, ...]:
        """Tokenize a text as it is after a mark. At the very start, a tokenizer may put a space before it."""
        return tuple(self._encode(self.marks.end + text)[len(self._encode(self.marks.end)) :])


def find_marks(name: str, source: str, vocabulary: Vocabulary) -> Marks | None:
    """Return the marks of this name that the model has tokens for. Those that its template writes come first."""
    known = [one for one in marks_named(name) if vocabulary.named.keys() >= {one.start, one.end}]
    unwritten = (one for one in known if name or not one.answer_header)
    return next((one for one in known if one.start in source), None) or next(unwritten, None)


def _has_headers(constraints: OutputConstraints) -> bool:
    """Tell whether the frame of the tools reads the header of the answer."""
    return bool(constraints.tools and constraints.tools.call_format.channels)


def _whitespace_around(marks: Marks, render: Render) -> tuple[str, str]:
    """Return the line breaks that the template writes before a thought, though not in a prompt, and after one."""
    question, thought = {"role": "user", "content": "Hello."}, dict.fromkeys(("reasoning", "reasoning_content"), "¶")
    try:
        prompt = render([question], add_generation_prompt=True)
        whole = render([question, {"role": "assistant", "content": "§", **thought}])
    except (TemplateError, TypeError, ValueError):
        return "", ""
    before = re.match(rf"(\n+){re.escape(marks.start)}", whole.removeprefix(prompt))
    after = re.search(rf"¶\s*{re.escape(marks.end)}(\n+)§", whole)
    return before[1] if before and whole.startswith(prompt) else "", after[1] if after else ""
