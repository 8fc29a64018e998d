"""Turns a reply's bytes into text that is safe to send: whole characters, and nothing that may become a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    """An incremental UTF-8 decoder that watches for stop strings. `stopped_by` is the one that it found."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped_by = ""
        self._stops = [stop for stop in stops if stop]
        self._held, self._unfinished = "", b""  # The bytes are the start of a character.

    def push(self, data: bytes, *, may_stop: bool = True) -> str:
        """Decode more bytes, and return the text that is safe to send. It ends before any stop string."""
        decoded, used = codecs.utf_8_decode(data := self._unfinished + data, "replace", False)
        text, self._unfinished = self._held + decoded, data[used:]
        if not (may_stop and self._stops):
            self._held = ""
            return text
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (start, self.stopped_by), self._held = min(found), ""
            return text[:start]
        safe = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return the text that was held back. A character that the last token left unfinished is dropped."""
        held, self._held = self._held, ""
        return held
