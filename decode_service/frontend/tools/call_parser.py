"""Splits a reply into text and calls as it arrives. The frame guarantees its shape, so nothing is checked again."""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from decode_service.frontend.output import json_fields
from decode_service.frontend.output.overruled import Wish
from decode_service.frontend.output.text_stream import TextStream
from decode_service.frontend.request.tools import NAME
from decode_service.frontend.tools.arguments.reader import Arguments, JsonArguments, LiteralArguments
from decode_service.frontend.tools.arguments.tagged import TaggedArguments
from decode_service.frontend.tools.arguments.types import ArgumentTypes
from decode_service.frontend.tools.call_format import CallFormat
from decode_service.frontend.tools.marked import marked_text
from decode_service.frontend.tools.spellings import marked_regex, usual
from guiderail_shared.tokens.vocabulary import SPECIAL_MARK


@dataclass
class ToolCall:
    """A piece of one call, or all of it. Only the first piece has the id and the name."""

    index: int
    is_custom: bool
    arguments: str = ""  # Of a custom tool, its input.
    id: str = ""
    name: str = ""


class FinishedCall(NamedTuple):
    """One call's arguments, and their byte offsets in the reply."""

    call: int
    tool: str
    start: int
    end: int
    arguments: Arguments

    def json_offset(self, offset: int) -> int:
        """Return the offset in `arguments.json` that stands for one in the reply, whatever the format."""
        return self.arguments.json_offset(offset - self.start)

    def json_wishes(self, wishes: Iterable[Wish]) -> list[Wish]:
        """Return the wishes within the arguments, as they would have been in JSON."""
        own = (Wish(offset - self.start, text) for offset, text in wishes if self.start <= offset < self.end)
        return [*map(self.arguments.json_wish, own)]


class _Texts:
    """The fixed texts of a format, as marked bytes. One that may still grow is compared without its whitespace."""

    def __init__(self, call_format: CallFormat, names: tuple[str, ...]) -> None:
        def marked(spelling: str) -> bytes:
            return marked_text(usual(spelling), call_format.tokens)

        def regex(*spellings: str) -> bytes:
            return marked_regex(spellings, call_format.tokens)

        leads, channels = call_format.leads(names), call_format.channels
        self.marker = marked(call_format.marker)
        self.headers = (marked(channels.answer), marked(channels.preamble)) if channels else ()
        self.next_message = marked(channels.next_message) if channels else b""
        self.lead = re.compile(regex(*leads))
        self.starts = [_squeezed(text) for text in (*map(marked, leads), *self.headers)]
        # With no middle, only the byte after a name shows that it is whole.
        middle = regex(*call_format.middles) if any(call_format.middles) else b"(?=[^%s)" % NAME[1:].encode()
        self.first_name, self.next_name = (
            re.compile(b"%s(%s+)%s" % (regex(*before), NAME.encode(), middle))
            for before in (call_format.prefixed_openings, call_format.separators)
        )
        self.closing = re.compile(regex(*call_format.closings))
        self.closings = [_squeezed(marked(closing)) for closing in call_format.closings]


_texts_of = lru_cache(maxsize=256)(_Texts)


class ToolCallParser:
    """Parses the calls in one choice's output, which it is given as marked bytes.

    `tools` has those that may be called, each with its types if the format hides those. With `follows_text`, a call may
    come after prose. With `keeps_closed`, a call that closing completed is emitted like any other. Without it, each
    call is held back until its arguments end, and is dropped if closing wrote any of them.
    """

    def __init__(
        self,
        call_format: CallFormat,
        tools: Mapping[str, ArgumentTypes | None],
        custom_names: Collection[str],
        *,
        follows_text: bool,
        keeps_closed: bool,
    ) -> None:
        self.has_calls = False  # Whether a call has begun.
        self.count = 0  # How many calls have been emitted.
        self.text_start = 0  # The offset of the text, after any header.
        self.closed_fields: list[str] = []
        self.finished: list[FinishedCall] = []  # Of the emitted calls.
        self.dropped: list[str | None] = []  # The tool of each call that was left out, if its name was reached.
        self._syntax, self._texts = call_format.syntax, _texts_of(call_format, tuple(tools))
        self._tools, self._custom_names = tools, custom_names
        self._follows_text, self._keeps_closed = follows_text, keeps_closed
        self._buffer, self._is_at_start = b"", True  # Of the reply, or of a message in it.
        self._offset = self._closed_at = 0  # Bytes pushed so far, and those of them that came before any closing.
        self._next_name = self._texts.first_name
        # The call that is being read, if its name is not empty.
        self._name, self._start, self._sent, self._is_announced = "", 0, 0, False
        self._arguments: Arguments = JsonArguments()
        self._stream = TextStream(())

    def push(self, data: bytes, *, is_closing: bool = False, is_last: bool = False) -> tuple[bytes, list[ToolCall]]:
        """Read more of the reply. Return the text and the pieces of calls that are ready to be sent."""
        self._buffer, self._offset = self._buffer + data, self._offset + len(data)
        self._closed_at = self._closed_at if is_closing else self._offset
        text, calls = b"" if self.has_calls else self._take_text(is_last), list[ToolCall]()
        while self.has_calls and (self._name or self._find_name(is_closing)):
            calls += self._read_arguments(is_closing, is_last)
            if self._name:
                break
        if is_last and self.has_calls and not (self._is_announced if self._name else self._is_at_closing()):
            self.dropped.append(self._name or None)
        return text, calls

    def _take_text(self, is_last: bool) -> bytes:
        """Take from the buffer what is known to be no part of a call, nor the whitespace before one."""
        texts, text = self._texts, b""
        while self._is_text(is_last):
            buffer, end = self._buffer, (texts.marker or texts.next_message) if self._follows_text else b""
            if not end or (at := buffer.find(end)) < 0:
                starts = range(max(len(buffer) - len(end), 0), len(buffer) + 1)
                safe = buffer[: next(at for at in starts if end.startswith(buffer[at:]))].rstrip()
                self._buffer = b"" if is_last or not end else buffer[len(safe) :]
                text += buffer[: len(buffer) - len(self._buffer)]
                return text.partition(SPECIAL_MARK)[0] if end else text  # A reply may be cut within `end`.
            text += buffer[:at].rstrip()
            self._buffer, self._is_at_start = buffer[at:].removeprefix(texts.next_message), True
        return text

    def _is_text(self, is_last: bool) -> bool:
        """Tell whether the buffer is known to start with text. At the start, look for a call or a header first."""
        if not self._is_at_start:
            return True
        texts, buffer = self._texts, self._buffer
        if texts.lead.match(buffer):
            self.has_calls = True
            return False
        if header := next(filter(buffer.startswith, texts.headers), None):
            self._buffer, self.text_start = buffer[len(header) :], self._offset - len(buffer) + len(header)
        elif texts.headers or (not is_last and any(start.startswith(_squeezed(buffer)) for start in texts.starts)):
            return False
        self._is_at_start = False
        return True

    def _is_at_closing(self) -> bool:
        """Tell whether the buffer shows no start of a further call."""
        texts, buffer = self._texts, self._buffer
        is_whole = texts.closing.fullmatch(buffer) or any(one.startswith(_squeezed(buffer)) for one in texts.closings)
        return bool(is_whole) and self._next_name is texts.next_name

    def _find_name(self, is_closing: bool) -> bool:
        """Start the next call if its name has arrived in full, and tell whether it has."""
        if not (found := self._next_name.match(self._buffer)):
            return False
        self._name, self._buffer = found[1].decode(), self._buffer[found.end() :]
        self._next_name, self._start = self._texts.next_name, self._offset - len(self._buffer)
        self._stream, self._sent, self._is_announced = TextStream(()), 0, False
        if not (syntax := self._syntax):
            self._arguments = JsonArguments()
        elif syntax.style == "tags":
            self._arguments = TaggedArguments(syntax, self._tools[self._name])
        else:
            self._arguments = LiteralArguments(syntax)
        if is_closing and self._keeps_closed:
            self.closed_fields.append(f"/tool_calls/{self.count}")
        return True

    def _read_arguments(self, is_closing: bool, is_last: bool) -> list[ToolCall]:
        """Read the buffer as the current call's arguments, and return what can be emitted of the call."""
        rest, text, call = self._arguments.feed(self._buffer, is_last=is_last), self._arguments.json, None
        self._buffer, is_custom = rest or b"", self._name in self._custom_names
        if self._keeps_closed and not is_custom:
            call, self._sent = self._emit(self._stream.push(bytes(text[self._sent :]))), len(text)
        elif rest is not None and (self._keeps_closed or not is_closing):
            call = self._emit(json.loads(text)["input"] if is_custom else text.decode())
        if rest is not None:
            if call:
                self._finish(
                    FinishedCall(call.index, self._name, self._start, self._offset - len(rest), self._arguments)
                )
            else:
                self.dropped.append(self._name)
            self._name = ""
        return [call] if call and (call.id or call.arguments) else []

    def _finish(self, call: FinishedCall) -> None:
        self.finished.append(call)
        if self._closed_at < call.end:
            pointers = json_fields.closed_fields(bytes(call.arguments.json), call.json_offset(self._closed_at))
            self.closed_fields += (f"/tool_calls/{call.call}{pointer}" for pointer in pointers)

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


def _squeezed(text: bytes) -> bytes:
    return text.translate(None, b" \t\n\r")
