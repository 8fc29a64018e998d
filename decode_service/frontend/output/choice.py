"""One choice, from the engine's tokens to its thoughts, text and calls, and its `guiderail` object."""

import asyncio
from collections import Counter
from collections.abc import Sequence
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
from decode_service.frontend.output import json_fields
from decode_service.frontend.output.overruled import Wish, overruled_fields
from decode_service.frontend.output.stream_notes import StreamNotes
from decode_service.frontend.output.text_stream import TextStream
from decode_service.frontend.request.bodies import Body
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.tools.call_format import spelled, token_as_read
from decode_service.frontend.tools.call_parser import ToolCall, ToolCallParser
from decode_service.grammars.store import ResolvedGrammar
from guiderail_shared.tokens.vocabulary import Vocabulary

_DROPPED = "the call was dropped because the reply's budget ended inside it; raise max_tokens"


@dataclass
class ChoiceDelta:
    """A piece of one choice, or all of it. The last piece has `details`."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[OutputToken] = field(default_factory=list)  # Not those of calls, nor the one that ends it.
    token_ids: list[int] = field(default_factory=list)  # Of all that was generated.
    scored: list[OutputToken] = field(default_factory=list)  # Of the prompt.
    notes: dict[str, list[Json]] = field(default_factory=dict)  # What `stream_options` asked for.
    finish: FinishReason | Literal["tool_calls"] | None = None
    stopped_by: str | int | None = None
    details: Json = field(default_factory=dict)

    def extend(self, later: "ChoiceDelta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tokens += later.tokens
        self.token_ids += later.token_ids
        self.scored += later.scored
        self.add_calls(later.calls)
        self.finish, self.stopped_by, self.details = later.finish, later.stopped_by, later.details

    def add_calls(self, pieces: list[ToolCall]) -> None:
        for piece in pieces:
            if self.calls and self.calls[-1].index == piece.index:
                self.calls[-1].arguments += piece.arguments
            else:
                self.calls.append(replace(piece))


class ChoiceBuilder:
    """One that `is_mute` asked for no tokens. Its prompt is computed, and what the engine draws is dropped."""

    def __init__(
        self,
        index: int,
        request: EngineRequest,
        body: Body,
        guide: OutputConstraints,
        vocabulary: Vocabulary,
        ignored: Sequence[str],
        *,
        is_mute: bool = False,
    ) -> None:
        self.request, self._ignored = request, ignored
        self.cached_tokens = self.reasoning_tokens = 0
        self._index, self._body, self._guide, self._vocabulary, self._is_mute = index, body, guide, vocabulary, is_mute
        self._origins = Counter[TokenOrigin]()
        self._stream = TextStream([body.stop] if isinstance(body.stop, str) else body.stop)
        self._thoughts = TextStream(())
        self._structure, self._own = bytearray(), 0  # The answer, and how much of it came before any closing.
        self._read, self._wishes = bytearray(), list[Wish]()  # All that follows the thoughts, calls included.
        options = body.stream_options
        is_watched = body.stream and (options.include_fields or options.include_tokens)
        self._watcher = StreamNotes(options, guide) if is_watched else None
        self._reader = None
        if toolbox := guide.toolbox:
            follows_text = bool(toolbox.form.marker) and not guide.answer
            keeps_closed = body.on_budget != "close"
            self._reader = ToolCallParser(
                toolbox.form, vocabulary, toolbox.custom, follows_text=follows_text, keeps_closed=keeps_closed
            )

    @property
    def generated(self) -> int:
        return self._origins.total()

    async def advance(self, progress: RequestOutput) -> ChoiceDelta:
        self.cached_tokens = progress.cached_tokens
        delta = ChoiceDelta(self._index, finish=progress.finish)
        for token in progress.tokens:
            if token.part == ReplyPart.PROMPT:
                delta.scored.append(token)
            elif not self._is_mute:
                self._take(token, delta)
            if self._stream.stopped_by:
                delta.finish, delta.stopped_by = FinishReason.STOP, self._stream.stopped_by
                break
        if delta.finish:
            await self._finish(delta, progress.is_closed and not self._stream.stopped_by)
        delta.notes = self._watcher.notes() if self._watcher else {}
        return delta

    def _take(self, token: OutputToken, delta: ChoiceDelta) -> None:
        self._origins[token.origin] += 1
        delta.token_ids.append(token.id)
        if token.wish is not None:
            self._wishes.append(Wish(len(self._read), self._vocabulary.tokens[token.wish]))
        if token.part == ReplyPart.STOP:
            delta.stopped_by = token.id
            return
        if not (self._reader and self._reader.has_calls):
            delta.tokens.append(token)
        data = self._vocabulary.tokens[token.id]
        if self._watcher:
            self._watcher.see_token(token, data)
        if token.part in (ReplyPart.REASONING, ReplyPart.MARK):
            self.reasoning_tokens += 1
            delta.reasoning += self._thoughts.push(data) if token.part == ReplyPart.REASONING else ""
            return
        self._read += (read := token_as_read(token.id, self._vocabulary) if self._reader else data)
        if self._reader:
            data, calls = self._reader.push(read, is_closing=token.part == ReplyPart.CLOSING)
            delta.add_calls(calls)
        if self._guide.spells_tokens and token.part != ReplyPart.PROSE:
            data = spelled(data if self._reader else token_as_read(token.id, self._vocabulary))
        self._say(data, token.part, delta)
        if self._reader and self._reader.has_calls:
            delta.text += self._stream.flush()

    def _say(self, data: bytes, part: ReplyPart, delta: ChoiceDelta) -> None:
        is_answer = part != ReplyPart.PROSE and self._guide.answer is not None
        delta.text += self._stream.push(data, may_stop=not is_answer and self.generated > self._body.min_tokens)
        if is_answer:
            self._structure += data
            self._own = self._own if part == ReplyPart.CLOSING else len(self._structure)
        if is_answer and self._watcher:
            self._watcher.see_answer(data, is_closing=part == ReplyPart.CLOSING)

    async def _finish(self, delta: ChoiceDelta, is_closed: bool) -> None:
        reader, toolbox = self._reader, self._guide.toolbox
        if reader and not self._stream.stopped_by:
            data, calls = reader.push(b"", is_closing=is_closed, is_last=True)
            delta.add_calls(calls)
            self._say(data, ReplyPart.CLOSING if is_closed else ReplyPart.STRUCTURE, delta)
        delta.text += self._stream.flush()
        is_closed &= bool(self._guide.answer or (reader and reader.has_calls))  # Free text is merely cut.
        delta.details = await self._details(is_closed)
        if self._is_mute:
            delta.finish = FinishReason.LENGTH
        elif is_closed and self._body.on_budget == "close_as_stop":
            delta.finish = FinishReason.STOP
        if delta.finish == FinishReason.STOP and reader and reader.count and toolbox and not toolbox.demand.is_named:
            delta.finish = "tool_calls"

    async def _details(self, is_closed: bool) -> Json:
        structure, reader = bytes(self._structure), self._reader
        answer = None if reader and reader.has_calls else self._guide.answer
        checks, closed = answer.preface.checks if answer else (), reader.closed_fields if reader else []
        if is_closed and answer and answer.is_json:
            closed = json_fields.closed_fields(structure, self._own)
        details = {
            "grammar": self._grammar(is_answer=bool(answer)),
            "closed_early": is_closed,
            "closed_fields": closed,
            "dropped_calls": [{"name": name, "reason": _DROPPED} for name in reader.dropped] if reader else [],
            "ignored_fields": self._ignored,
            "overruled_fields": await asyncio.to_thread(self._overruled, answer) if self._wishes else [],
            "relaxed_violations": await asyncio.to_thread(json_fields.violations, structure, checks) if checks else [],
            **{f"{origin}_tokens": self._origins[origin] for origin in TokenOrigin},
        }
        if not self._body.overruled_fields:
            details["overruled_fields"] = None
        return details | {"structure_end": len(structure.decode(errors="ignore"))} if self._body.tail else details

    def _overruled(self, answer: ResolvedGrammar | None) -> list[dict[str, str]]:
        text, toolbox = bytes(self._read), self._guide.toolbox
        if answer or not (toolbox and self._reader):
            return overruled_fields(text, self._wishes, answer.preface.outline if answer else "")
        return [
            {**one, "field": f"/tool_calls/{call}{one['field']}"}
            for call, tool, start, end in self._reader.finished
            for one in overruled_fields(text[:end], self._wishes, toolbox.outlines[tool], start)
        ]

    def _grammar(self, is_answer: bool) -> Json | None:
        guide = self._guide
        if not (grammar := guide.answer if is_answer else guide.whole):
            return None
        version, warnings = (
            grammar.version,
            grammar.preface.warnings + (guide.toolbox.warnings if guide.toolbox else ()),
        )
        registered = {"subject": version.subject, "version": version.version} if version else {}
        return {"hash": grammar.digest, **registered, **({"warnings": warnings} if warnings else {})}
