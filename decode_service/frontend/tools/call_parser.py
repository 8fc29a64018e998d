"""Splits a reply into text and calls as it arrives. The frame guarantees its shape, so nothing is checked again."""

import json
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from decode_service.frontend.output import json_fields
from decode_service.frontend.output.text_stream import TextStream
from decode_service.frontend.tools.call_format import CallFormat, marked_text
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
    """The byte offsets of one call's arguments in the reply."""

    call: int
    tool: str
    start: int
    end: int


class ToolCallParser:
    """Parses the calls in one choice's output, which it is given as marked bytes (see `call_format.py`).

    With `follows_text`, a call may come after prose. With `keeps_closed`, a call that closing completed is emitted like
    any other. Without it, each call is held back until its arguments end, and is dropped if closing wrote any of them.
    """

    def __init__(
        self,
        call_format: CallFormat,
        vocabulary: Vocabulary,
        custom_names: Collection[str],
        *,
        follows_text: bool,
        keeps_closed: bool,
    ) -> None:
        self.has_calls = False  # Whether a call has begun.
        self.count = 0  # How many calls have been emitted.
        self.closed_fields: list[str] = []
        self.finished: list[ArgumentsSpan] = []  # Of the emitted calls.
        self.dropped: list[str | None] = []  # The tool of each call that was left out, if its name was reached.
        self._offset = 0  # Bytes pushed so far.
        self._custom_names, self._follows_text, self._keeps_closed = custom_names, follows_text, keeps_closed
        openings = {call_format.marker or call_format.opening: call_format.opening} | (
            {call_format.tag: call_format.tag + call_format.opening} if call_format.tag else {}
        )
        self._openings = {
            marked_text(lead, vocabulary): marked_text(opening, vocabulary) for lead, opening in openings.items()
        }
        self._middle = marked_text(call_format.middle, vocabulary)
        self._separator = marked_text(call_format.separator, vocabulary)
        self._closing = marked_text(call_format.closing, vocabulary)
        self._buffer, self._before_name = b"", 0
        self._name, self._scanner = "", json_fields.JsonScanner()
        self._stream, self._is_announced = TextStream(()), False
        self._closed_at = 0  # How many bytes of this call's arguments came before any closing.

    def push(self, data: bytes, *, is_closing: bool = False, is_last: bool = False) -> tuple[bytes, list[ToolCall]]:
        """Read more of the reply. Return the text and the pieces of calls that are ready to be sent."""
        self._buffer, self._offset = self._buffer + data, self._offset + len(data)
        text, calls = b"" if self.has_calls else self._take_text(is_last), list[ToolCall]()
        while self.has_calls and (self._name or self._find_name(is_closing)):
            calls += self._read_arguments(is_closing, is_last)
            if self._name:
                break
        if is_last and self.has_calls:
            is_dropped = not self._is_announced if self._name else not self._closing.startswith(self._buffer.rstrip())
            self.dropped += [self._name or None] if is_dropped else []
        return text, calls

    def _take_text(self, is_last: bool) -> bytes:
        """Take from the buffer what is known to be no part of a call, nor the whitespace before one."""
        buffer, safe = self._buffer, len(self._buffer)
        for lead, opening in self._openings.items():
            if (at := buffer.find(lead)) == 0 or (at > 0 and self._follows_text):
                self.has_calls, self._buffer, self._before_name = True, buffer[at:], len(opening)
                return buffer[:at].rstrip()
            starts = range(max(len(buffer) - len(lead), 0), len(buffer)) if self._follows_text else [0]
            safe = min([safe, *(at for at in starts if lead.startswith(buffer[at:]))])
        text = buffer if is_last else buffer[:safe].rstrip() if self._follows_text else buffer[:safe]
        if text and not self._follows_text:
            self._openings = {}
        self._buffer = buffer[len(text) :]
        return text

    def _find_name(self, is_closing: bool) -> bool:
        """Start the next call if its name has arrived in full, and tell whether it has."""
        name, middle, rest = self._buffer[self._before_name :].partition(self._middle)
        if middle:
            self._name, self._buffer, self._before_name = name.decode(), rest, len(self._separator)
            self._scanner, self._stream = json_fields.JsonScanner(), TextStream(())
            self._is_announced, self._closed_at = False, 0
            if is_closing and self._keeps_closed:
                self.closed_fields.append(f"/tool_calls/{self.count}")
        return bool(middle)

    def _read_arguments(self, is_closing: bool, is_last: bool) -> list[ToolCall]:
        """Read the buffer as the current call's arguments, and return what can be emitted of the call."""
        text, begun, is_custom = self._scanner.text, len(self._scanner.text), self._name in self._custom_names
        spans = self._scanner.feed(self._buffer, is_last=is_last)
        is_complete = bool(spans) and not spans[-1].pointer
        end = spans[-1].end if is_complete else len(text)
        self._buffer, self._closed_at = bytes(text[end:]), self._closed_at if is_closing else end
        call = None
        if self._keeps_closed and not is_custom:
            call = self._emit(self._stream.push(bytes(text[begun:end])))
        elif is_complete and (self._keeps_closed or self._closed_at == end):
            call = self._emit(json.loads(text[:end])["input"] if is_custom else text[:end].decode())
        if is_complete:
            if call:
                stop = self._offset - len(self._buffer)
                self.finished.append(ArgumentsSpan(call.index, self._name, stop - end, stop))
            else:
                self.dropped.append(self._name)
            if call and self._closed_at < end:
                pointers = json_fields.closed_fields(bytes(text[:end]), self._closed_at)
                self.closed_fields += (f"/tool_calls/{call.index}{pointer}" for pointer in pointers)
            self._name = ""
        return [call] if call and (call.id or call.arguments) else []

    def _emit(self, arguments: str) -> ToolCall:
        """Make the next piece of the current call. The first gets the name and a new id."""
        if self._is_announced:
            return ToolCall(index=self.count - 1, is_custom=False, arguments=arguments)
        self._is_announced, self.count = True, self.count + 1
        return ToolCall(
            index=self.count - 1,
            is_custom=self._name in self._custom_names,
            arguments=arguments,
            id=f"call_{secrets.token_hex(12)}",
            name=self._name,
        )
