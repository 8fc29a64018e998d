"""Tokenizes once the parts that prompts have in common, such as a system message or a conversation's earlier turns.

A tokenizer first finds its added tokens in a text, and then treats each stretch between them on its own. So a text may
be cut just before such a token, and the *segments* tokenized apart, if nothing before it bears on its match:

    <|im_start|>system\\nBe brief.  |  <|im_end|>\\n  |  <|im_start|>user\\nHello  |  <|im_end|>\\n

Segments are kept apart by salt, as the radix cache's prefixes are, so that timing shows no key another's texts.
"""

import re
import sys
import threading
from collections.abc import Sequence

from cachetools import LRUCache
from tokenizers import AddedToken, Tokenizer

_CACHE_BYTES = 32 << 20
_ENTRY_BYTES, _TOKEN_BYTES = 400, 40
_MOST_CUTS = 2_048  # Each costs a look-up, and an entry.
_MARK = re.compile(r"<[^\s<>\[\]]{1,60}>|\[[^\s<>\[\]]{1,60}\]")  # What the tokens of chat templates look like.
_PROBE = "a"


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Tokenize a text whole. Other threads can run meanwhile, which the tokenizer's own `encode` does not let them."""
    tokens: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return tokens


class SegmentCache:
    """Gives the tokens that `encode` gives, from an LRU cache of segments. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, cache_bytes: int = _CACHE_BYTES) -> None:
        self._tokenizer, self._wrapping = tokenizer, _wrapping(tokenizer)
        added = [] if tokenizer.encode_special_tokens else tokenizer.get_added_tokens_decoder().values()
        self._marks = _safe_marks([token for token in added if not token.normalized])
        self._lock = threading.Lock()
        self._segments = LRUCache[tuple[str, str], tuple[list[int], int]](cache_bytes, lambda entry: entry[1])

    def encode(self, text: str, add_special_tokens: bool, salt: str) -> list[int]:
        if self._wrapping is None:
            return encode(self._tokenizer, text, add_special_tokens)
        before, after = self._wrapping if add_special_tokens else ([], [])
        tokens, segments = [*before], self._cut(text)
        with self._lock:
            entries = {segment: self._segments.get((salt, segment)) for segment in segments}
        known = {segment: entry[0] for segment, entry in entries.items() if entry}
        if new := [segment for segment in entries if segment not in known]:
            # In one call, since each lets go of the GIL, and may then wait milliseconds for it.
            encodings = self._tokenizer.encode_batch_fast(new, add_special_tokens=False)
            known |= {segment: self._add(salt, segment, one.ids) for segment, one in zip(new, encodings, strict=True)}
        for segment in segments:
            tokens += known[segment]
        return tokens + after

    def _cut(self, text: str) -> list[str]:
        segments, start = [], 0
        for mark in _MARK.finditer(text):
            if mark[0] in self._marks and mark.start():
                segments.append(text[start : (start := mark.start())])
                if len(segments) == _MOST_CUTS:
                    break
        return [*segments, text[start:]]

    def _add(self, salt: str, segment: str, tokens: list[int]) -> list[int]:
        size = _ENTRY_BYTES + sys.getsizeof(salt) + sys.getsizeof(segment) + _TOKEN_BYTES * len(tokens)
        if size <= self._segments.maxsize // 8:  # One text must not push out all the others.
            with self._lock:
                self._segments[salt, segment] = tokens, size
        return tokens


def _safe_marks(added: Sequence[AddedToken]) -> frozenset[str]:
    """Return the added tokens that the tokenizer finds wherever their text stands, and that take nothing before it.

    `added` are those that it looks for in the raw text, where the leftmost match wins, and of those the longest.
    """
    endings = {one.content[at:] for one in added for at in range(1, len(one.content)) if one.content[at] in "<["}
    choosy = [one.content for one in added if one.lstrip or one.single_word]
    return frozenset(
        text
        for text in (one.content for one in added)
        if _MARK.fullmatch(text)
        and not any(text.startswith(ending) or ending.startswith(text) for ending in endings)
        and not any(other.startswith(text) for other in choosy)
    )


def _wrapping(tokenizer: Tokenizer) -> tuple[list[int], list[int]] | None:
    """Find the special tokens that the tokenizer adds before and after any text. Return None if it does otherwise."""
    bare, wrapped, empty = (encode(tokenizer, *one) for one in ((_PROBE, False), (_PROBE, True), ("", True)))
    splits = [(empty[:at], empty[at:]) for at in range(len(empty) + 1) if wrapped == empty[:at] + bare + empty[at:]]
    return splits[0] if len(splits) == 1 else None
