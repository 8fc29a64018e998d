"""Builds one choice from the engine's tokens: its reasoning, text and tool calls, and its `guiderail` object."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from decode_service.engine.messages import (
    EngineRequest,
    FinishReason,
    OutputToken,
    ReplyPart,
    RequestOutput,
    TokenOrigin,
)
from decode_service.frontend.constraints.output_constraints import OutputConstraints
from decode_service.frontend.lanes import SMALL_WORK
from decode_service.frontend.output import json_fields
from decode_service.frontend.output.json_fields import ValueSpan
from decode_service.frontend.output.overruled import Wish, overruled_fields
from decode_service.frontend.output.stream_notes import StreamNotes
from decode_service.frontend.output.text_stream import TextStream
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.bodies import Body, ChatBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.scoring.confidence import FieldScorer
from decode_service.frontend.scoring.fields import Field, answer_fields, call_fields
from decode_service.frontend.scoring.probing import Weighing
from decode_service.frontend.tools.call_parser import ToolCall, ToolCallParser
from decode_service.frontend.tools.marked import marked_token, unmarked
from decode_service.grammars.store import ResolvedGrammar
from guiderail_shared.tokens.vocabulary import Vocabulary

_DROPPED = "the call was dropped because the reply's budget ended inside it; raise max_tokens"
_ORIGINS = {origin: f"{origin}_tokens" for origin in TokenOrigin}  # Each with the field that counts it.
_WISH_WORK = 64  # Finding what overruled a wish takes about as long as reading so many bytes.


@dataclass(slots=True)
class ChoiceDelta:
    """A piece of one choice, or all of it. The last piece has `finish_reason` and `details`."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[OutputToken] = field(default_factory=list)  # Neither the stop token nor those of tool calls.
    token_ids: list[int] = field(default_factory=list)  # Of every generated token.
    scored_prompt: list[OutputToken] = field(default_factory=list)  # The prompt's tokens, if it was scored.
    notes: dict[str, list[Json]] = field(default_factory=dict)  # What `stream_options` asked for.
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stopped_by: str | int | None = None
    details: Json = field(default_factory=dict)  # The choice's `guiderail` object.

    def extend(self, later: "ChoiceDelta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tokens += later.tokens
        self.token_ids += later.token_ids
        self.scored_prompt += later.scored_prompt
        self.add_calls(later.calls)
        self.finish_reason, self.stopped_by, self.details = later.finish_reason, later.stopped_by, later.details

    def add_calls(self, pieces: list[ToolCall]) -> None:
        """Add pieces of tool calls, merging those of the same call."""
        for piece in pieces:
            if self.calls and self.calls[-1].index == piece.index:
                self.calls[-1].arguments += piece.arguments
            else:
                self.calls.append(replace(piece))


class ChoiceBuilder:
    """Detokenizes the output of one `EngineRequest`, and sorts it into reasoning, text and tool calls.

    A choice that `is_prompt_only` asked for no tokens. Its prompt is computed, and the token that the engine samples is
    dropped.
    """

    def __init__(
        self,
        index: int,
        engine_request: EngineRequest,
        body: Body,
        constraints: OutputConstraints,
        vocabulary: Vocabulary,
        ignored: Sequence[str],
        *,
        is_prompt_only: bool = False,
    ) -> None:
        self.engine_request, self._ignored = engine_request, ignored
        self.completion_tokens = self.cached_tokens = self.reasoning_tokens = 0
        self._index, self._body, self._is_prompt_only = index, body, is_prompt_only
        self._constraints, self._vocabulary = constraints, vocabulary
        self._origins = dict.fromkeys(_ORIGINS, 0)
        self._text_stream = TextStream([body.stop] if isinstance(body.stop, str) else body.stop)
        self._reasoning_stream = TextStream(())
        self._answer, self._closed_at = bytearray(), 0  # The answer, and how much came before any closing.
        self._reply, self._wishes = bytearray(), list[Wish]()  # All that follows the reasoning, calls too.
        self._is_answer_cut = False  # By the budget, and left unclosed.
        options = body.stream_options
        wants_notes = body.stream and (options.include_fields or options.include_tokens)
        self._stream_notes = StreamNotes(options, constraints) if wants_notes else None
        self.scorer = None
        if body.field_confidence and not is_prompt_only:
            self.scorer = FieldScorer(engine_request, vocabulary, follows_chat=isinstance(body, ChatBody))
        self._call_parser = None
        if tools := constraints.tools:
            follows_text, keeps_closed = not constraints.answer, body.on_budget != "close"
            self._call_parser = ToolCallParser(
                tools.call_format, tools.types, tools.custom_names, follows_text=follows_text, keeps_closed=keeps_closed
            )
        # The part whose tokens are text and nothing more, if there is one. Most of a reply is such a run.
        self._plain_part: ReplyPart | None = None
        is_watched = wants_notes or self.scorer or body.stop
        if not (tools or is_watched or is_prompt_only or constraints.allows_special_tokens):
            self._plain_part = ReplyPart.STRUCTURE if constraints.answer else ReplyPart.PROSE

    @property
    def is_urgent(self) -> bool:
        """Whether output must be looked at as it arrives: to be streamed, or to be searched for a stop string."""
        return bool(self._body.stream or self._body.stop)

    async def advance(self, output: RequestOutput) -> ChoiceDelta:
        """Turn the engine's next tokens into a delta. A stop string can finish the choice before the engine does."""
        self.cached_tokens = output.cached_tokens
        delta = ChoiceDelta(self._index, finish_reason=output.finish)
        for token in output.tokens[self._add_plain_run(output.tokens, delta) :]:
            if token.part == ReplyPart.PROMPT:
                delta.scored_prompt.append(token)
            elif not self._is_prompt_only:
                self._add_token(token, delta)
            if self._text_stream.stopped_by:
                delta.finish_reason, delta.stopped_by = FinishReason.STOP, self._text_stream.stopped_by
                break
        if delta.finish_reason:
            await self._finish(delta, output.is_closed and not self._text_stream.stopped_by)
        if self._stream_notes:
            delta.notes = self._stream_notes.drain()
        return delta

    def plan_scoring(self, tokenizer: PromptTokenizer) -> list[Weighing]:
        """Give the finished reply's fields to its `scorer`, and return what that has yet to weigh. Blocks."""
        assert self.scorer
        return self.scorer.plan(bytes(self._reply), self.fields(), tokenizer)

    def fields(self) -> Iterator[Field]:
        """Yield the finished reply's values that hold no other, or its whole text if that is not JSON."""
        text = bytes(self._reply)
        answer, tools, parser = self._constraints.answer, self._constraints.tools, self._call_parser
        start = parser.text_start if parser else 0
        if tools and parser and parser.has_calls:
            for call in parser.finished:
                yield from call_fields(text, call, tools.call_format.syntax, tools.outlines[call.tool])
        elif answer and answer.is_json:
            yield from answer_fields(text, start, answer.preface.outline)
        elif answer and not self._is_answer_cut:
            options = self._body.structured_outputs.choice or self._body.guided_choice or ()
            own, end = self._answer.decode(errors="replace"), len(self._answer if self._body.tail else text)
            yield Field(ValueSpan("", start, end), {one: one for one in options}, own if own in options else None)

    def _add_plain_run(self, tokens: list[OutputToken], delta: ChoiceDelta) -> int:
        """Add the first tokens at once, for as long as they are only text. Return how many those are."""
        texts, origins, part, data = self._vocabulary.tokens, self._origins, self._plain_part, bytearray()
        ids = delta.token_ids
        for token in tokens:
            if token.part != part:
                break
            if token.wish is not None:
                self._wishes.append(Wish(len(self._reply) + len(data), texts[token.wish]))
            origins[token.origin] += 1
            ids.append(token.id)
            data += texts[token.id]
        if part and (count := len(ids)):
            self.completion_tokens += count
            delta.tokens = tokens[:count]
            self._reply += data
            self._add_text(bytes(data), part, delta)
        return len(ids)

    def _add_token(self, token: OutputToken, delta: ChoiceDelta) -> None:
        self.completion_tokens += 1
        self._origins[token.origin] += 1
        delta.token_ids.append(token.id)
        if self.scorer:
            self.scorer.see(token, len(self._reply))
        if token.wish is not None:
            self._wishes.append(Wish(len(self._reply), self._vocabulary.tokens[token.wish]))
        if token.part == ReplyPart.STOP:
            delta.stopped_by = token.id
            return
        if not (self._call_parser and self._call_parser.has_calls):
            delta.tokens.append(token)
        data = self._vocabulary.tokens[token.id]
        if self._stream_notes:
            self._stream_notes.see_token(token, data)
        if token.part in (ReplyPart.REASONING, ReplyPart.MARK):
            self.reasoning_tokens += 1
            delta.reasoning += self._reasoning_stream.push(data) if token.part == ReplyPart.REASONING else ""
            return
        self._reply += (marked := marked_token(token.id, self._vocabulary) if self._call_parser else data)
        if self._call_parser:
            data, calls = self._call_parser.push(marked, is_closing=token.part == ReplyPart.CLOSING)
            delta.add_calls(calls)
        if self._constraints.allows_special_tokens and token.part != ReplyPart.PROSE:
            data = unmarked(data if self._call_parser else marked_token(token.id, self._vocabulary))
        self._add_text(data, token.part, delta)
        if self._call_parser and self._call_parser.has_calls:
            delta.text += self._text_stream.flush()

    def _add_text(self, data: bytes, part: ReplyPart, delta: ChoiceDelta) -> None:
        """Add bytes to the choice's text. A stop string never ends the constrained answer."""
        is_answer = part != ReplyPart.PROSE and self._constraints.answer is not None
        may_stop = not is_answer and self.completion_tokens > self._body.min_tokens
        delta.text += self._text_stream.push(data, may_stop=may_stop)
        if is_answer:
            self._answer += data
            self._closed_at = self._closed_at if part == ReplyPart.CLOSING else len(self._answer)
        if is_answer and self._stream_notes:
            self._stream_notes.see_answer(data, is_closing=part == ReplyPart.CLOSING)

    async def _finish(self, delta: ChoiceDelta, is_closed: bool) -> None:
        """Flush what was held back, and set the last delta's details and final finish reason."""
        parser, tools = self._call_parser, self._constraints.tools
        if parser and not self._text_stream.stopped_by:
            data, calls = parser.push(b"", is_closing=is_closed, is_last=True)
            delta.add_calls(calls)
            self._add_text(data, ReplyPart.CLOSING if is_closed else ReplyPart.STRUCTURE, delta)
        delta.text += self._text_stream.flush()
        is_closed &= bool(self._constraints.answer or (parser and parser.has_calls))  # Free text is merely cut.
        is_in_tail = self._body.tail and len(self._reply) > len(self._answer)
        self._is_answer_cut = delta.finish_reason == FinishReason.LENGTH and not (is_closed or is_in_tail)
        delta.details = await self._details(is_closed)
        if self._is_prompt_only:
            delta.finish_reason = FinishReason.LENGTH
        elif is_closed and self._body.on_budget == "close_as_stop":
            delta.finish_reason = FinishReason.STOP
        if delta.finish_reason == FinishReason.STOP and parser and parser.count and tools and not tools.policy.is_named:
            delta.finish_reason = "tool_calls"

    async def _details(self, is_closed: bool) -> Json:
        """Build the choice's `guiderail` object."""
        text, parser = bytes(self._answer), self._call_parser
        answer = None if parser and parser.has_calls else self._constraints.answer
        checks, closed = answer.preface.checks if answer else (), parser.closed_fields if parser else []
        if is_closed and answer and answer.is_json:
            closed = json_fields.closed_fields(text, self._closed_at)
        details = {
            "grammar": self._grammar_details(is_answer=bool(answer)),
            "closed_early": is_closed,
            "closed_fields": closed,
            "dropped_calls": [{"name": name, "reason": _DROPPED} for name in parser.dropped] if parser else [],
            "ignored_fields": self._ignored,
            "overruled_fields": await self._overruled_fields(answer) if self._wishes else [],
            "relaxed_violations": await asyncio.to_thread(json_fields.violations, text, checks) if checks else [],
            **{_ORIGINS[origin]: count for origin, count in self._origins.items()},
        }
        if not self._body.overruled_fields:
            details["overruled_fields"] = None
        return details | {"structure_end": len(text.decode(errors="ignore"))} if self._body.tail else details

    async def _overruled_fields(self, answer: ResolvedGrammar | None) -> list[dict[str, str]]:
        work = len(self._reply) + _WISH_WORK * len(self._wishes)
        if answer and work + len(answer.preface.outline) <= SMALL_WORK:
            return self._find_overruled(answer)
        return await asyncio.to_thread(self._find_overruled, answer)

    def _find_overruled(self, answer: ResolvedGrammar | None) -> list[dict[str, str]]:
        text, tools, parser = bytes(self._reply), self._constraints.tools, self._call_parser
        if answer or not (tools and parser):
            start = parser.text_start if parser else 0
            return overruled_fields(text, self._wishes, answer.preface.outline if answer else "", start)
        wishes = [wish.diverging_from(text) for wish in self._wishes]
        return [
            {**one, "field": f"/tool_calls/{call.call}{one['field']}"}
            for call in parser.finished
            for one in overruled_fields(bytes(call.arguments.json), call.json_wishes(wishes), tools.outlines[call.tool])
        ]

    def _grammar_details(self, is_answer: bool) -> Json | None:
        constraints = self._constraints
        if not (grammar := constraints.answer if is_answer else constraints.grammar):
            return None
        version = grammar.version
        warnings = grammar.preface.warnings + (constraints.tools.warnings if constraints.tools else ())
        registered = {"subject": version.subject, "version": version.version} if version else {}
        return {"hash": grammar.digest, **registered, **({"warnings": warnings} if warnings else {})}
