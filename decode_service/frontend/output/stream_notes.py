"""Collects what `stream_options` can add to a stream: each JSON value as it is completed, and each token's origin."""

import json

from decode_service.engine.messages import OutputToken, ReplyPart
from decode_service.frontend.constraints.output_constraints import OutputConstraints
from decode_service.frontend.output.json_fields import JsonScanner
from decode_service.frontend.output.text_stream import TextStream
from decode_service.frontend.request.bodies import StreamOptions
from decode_service.frontend.request.parsing import Json


class StreamNotes:
    """Gathers one choice's notes from one delta to the next."""

    def __init__(self, options: StreamOptions, constraints: OutputConstraints) -> None:
        self._options, self._constraints = options, constraints
        self._scanner = JsonScanner() if constraints.answer and constraints.answer.is_json else None
        self._text = TextStream(())
        self._notes: dict[str, list[Json]] = {}

    def see_answer(self, data: bytes, *, is_closing: bool) -> None:
        """Read more of the answer, and note each value inside it that these bytes complete."""
        if not (scanner := self._scanner):
            return
        for pointer, start, end in scanner.feed(data):
            if pointer and self._options.include_fields:
                text = scanner.text[start:end].decode()
                # Parsed, a value of any depth would overflow the stack of this process, and that of the client.
                is_deep = scanner.unnamed and scanner.unnamed[-1][0] > start
                value = {"text": text} if is_deep else {"value": json.loads(text)}
                self._note("fields", pointer=pointer, **value, is_closed=is_closing)

    def see_token(self, token: OutputToken, data: bytes) -> None:
        if self._options.include_tokens:
            self._note("tokens", text=self._text.push(data), origin=token.origin, part=self._part(token))

    def drain(self) -> dict[str, list[Json]]:
        """Return the notes gathered since the last call, and forget them."""
        notes, self._notes = self._notes, {}
        return notes

    def _note(self, kind: str, **fields: object) -> None:
        self._notes.setdefault(kind, []).append(fields)

    def _part(self, token: OutputToken) -> str:
        if token.part in (ReplyPart.REASONING, ReplyPart.MARK):
            return "reasoning"
        if not (answer := self._constraints.answer):
            return "core" if self._constraints.grammar else "text"
        is_relaxed = self._scanner and self._scanner.member in answer.preface.relaxed
        return "tail" if is_relaxed or token.part == ReplyPart.PROSE else "core"
