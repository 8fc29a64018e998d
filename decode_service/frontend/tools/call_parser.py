"""Splits a reply into text and calls as it arrives. The frame guarantees its shape, so nothing is checked again."""

import json
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from decode_service.frontend.output import json_fields
from decode_service.frontend.output.text_stream import TextStream
from decode_service.frontend.tools.call_format import CallFormat, as_read
from guiderail_shared.tokens.vocabulary import Vocabulary


@dataclass
class ToolCall:
    """A piece of one call, or all of it. Only the first piece has the id and the name."""

    index: int
    is_custom: bool
    arguments: str = ""  # Of a custom tool, its input.
    id: str = ""
    name: str = ""


class ArgumentsSpan(NamedTuple):
    """Where the arguments of a call stand in the reply."""

    call: int
    tool: str
    start: int
    end: int


class ToolCallParser:
    """Unless it `keeps_closed` calls, it holds each back until it is known to be the model's own."""

    def __init__(
        self,
        form: CallFormat,
        vocabulary: Vocabulary,
        custom: Collection[str],
        *,
        follows_text: bool,
        keeps_closed: bool,
    ) -> None:
        self.has_calls = False  # Whether one has begun.
        self.count = 0  # Of those given out.
        self.closed_fields: list[str] = []
        self.finished: list[ArgumentsSpan] = []  # Of the calls given out.
        self.dropped: list[str | None] = []  # The tool of each call that was left out, if its name was reached.
        self._read = 0  # Bytes pushed so far.
        self._custom, self._follows_text, self._keeps_closed = custom, follows_text, keeps_closed
        openings = {form.marker or form.opening: form.opening} | (
            {form.tag: form.tag + form.opening} if form.tag else {}
        )
        self._openings = {as_read(lead, vocabulary): as_read(whole, vocabulary) for lead, whole in openings.items()}
        self._middle, self._separator = as_read(form.middle, vocabulary), as_read(form.separator, vocabulary)
        self._closing = as_read(form.closing, vocabulary)
        self._held, self._before_name = b"", 0
        self._name, self._arguments = "", json_fields.JsonScanner()
        self._stream, self._is_announced, self._own = TextStream(()), False, 0

    def push(self, data: bytes, *, is_closing: bool = False, is_last: bool = False) -> tuple[bytes, list[ToolCall]]:
        self._held, self._read = self._held + data, self._read + len(data)
        text, calls = b"" if self.has_calls else self._text(is_last), list[ToolCall]()
        while self.has_calls and (self._name or self._find_name(is_closing)):
            calls += self._read_arguments(is_closing, is_last)
            if self._name:
                break
        if is_last and self.has_calls:
            is_dropped = not self._is_announced if self._name else not self._closing.startswith(self._held.rstrip())
            self.dropped += [self._name or None] if is_dropped else []
        return text, calls

    def _text(self, is_last: bool) -> bytes:
        """What is now known to be no part of a call, nor the whitespace before one."""
        held, safe = self._held, len(self._held)
        for lead, opening in self._openings.items():
            if (at := held.find(lead)) == 0 or (at > 0 and self._follows_text):
                self.has_calls, self._held, self._before_name = True, held[at:], len(opening)
                return held[:at].rstrip()
            starts = range(max(len(held) - len(lead), 0), len(held)) if self._follows_text else [0]
            safe = min([safe, *(at for at in starts if lead.startswith(held[at:]))])
        text = held if is_last else held[:safe].rstrip() if self._follows_text else held[:safe]
        if text and not self._follows_text:
            self._openings = {}
        self._held = held[len(text) :]
        return text

    def _find_name(self, is_closing: bool) -> bool:
        name, middle, rest = self._held[self._before_name :].partition(self._middle)
        if middle:
            self._name, self._held, self._before_name = name.decode(), rest, len(self._separator)
            self._arguments, self._stream, self._is_announced, self._own = (
                json_fields.JsonScanner(),
                TextStream(()),
                False,
                0,
            )
            if is_closing and self._keeps_closed:
                self.closed_fields.append(f"/tool_calls/{self.count}")
        return bool(middle)

    def _read_arguments(self, is_closing: bool, is_last: bool) -> list[ToolCall]:
        text, begun, is_custom = self._arguments.text, len(self._arguments.text), self._name in self._custom
        spans = self._arguments.feed(self._held, is_last=is_last)
        is_whole = bool(spans) and not spans[-1].pointer
        end = spans[-1].end if is_whole else len(text)
        self._held, self._own = bytes(text[end:]), self._own if is_closing else end
        call = None
        if self._keeps_closed and not is_custom:
            call = self._piece(self._stream.push(bytes(text[begun:end])))
        elif is_whole and (self._keeps_closed or self._own == end):
            call = self._piece(json.loads(text[:end])["input"] if is_custom else text[:end].decode())
        if is_whole:
            if call:
                stop = self._read - len(self._held)
                self.finished.append(ArgumentsSpan(call.index, self._name, stop - end, stop))
            else:
                self.dropped.append(self._name)
            if call and self._own < end:
                pointers = json_fields.closed_fields(bytes(text[:end]), self._own)
                self.closed_fields += (f"/tool_calls/{call.index}{pointer}" for pointer in pointers)
            self._name = ""
        return [call] if call and (call.id or call.arguments) else []

    def _piece(self, arguments: str) -> ToolCall:
        if self._is_announced:
            return ToolCall(self.count - 1, False, arguments)
        self._is_announced, self.count = True, self.count + 1
        return ToolCall(
            self.count - 1, self._name in self._custom, arguments, f"call_{secrets.token_hex(12)}", self._name
        )
