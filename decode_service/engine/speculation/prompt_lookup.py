"""Finds where the end of a text has stood before, and what came next there.

It compares bytes, not tokens: `Maria` after a quote is another token than ` Maria` in a sentence.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from guiderail_shared.tokens.trie import Trie
from guiderail_shared.tokens.vocabulary import SPECIAL_MARK

_LENGTHS = (1, 2, 3, 5, 8)  # In tokens.


class Match(NamedTuple):
    """The token that followed an earlier occurrence of the text's ending."""

    token: int
    length: int  # Of the ending that matched, in tokens.
    rank: int  # How many shorter matches are more recent.
    is_whole: bool  # Whether the match ended between two tokens.


class PromptLookup:
    """A sequence's prompt and reply as bytes, to be searched for its own ending."""

    def __init__(self, texts: Sequence[bytes], trie: Trie) -> None:
        self._texts, self._trie = texts, trie
        self._tokens: list[int] = []
        self._text = bytearray()
        self._starts = [0]

    def __len__(self) -> int:
        return len(self._tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        for token in tokens:
            self._text += self._texts[token] or SPECIAL_MARK
            self._starts.append(len(self._text))

    def truncate(self, count: int) -> None:
        del self._text[self._starts[count] :], self._starts[count + 1 :], self._tokens[count:]

    def matches(self) -> Iterator[Match]:
        """Yield matches, from the most recent of the last token back to the most recent of the longest ending."""
        text, starts, lengths, end = self._text, self._starts, {}, len(self._text) - 1
        for length in _LENGTHS:
            ending = text[starts[max(len(self) - length, 0)] :]
            if (start := text.rfind(ending, 0, end)) < 0:
                break
            end = start + len(ending)
            lengths[end] = length
        for rank, (end, length) in enumerate(lengths.items()):
            index = bisect_right(starts, end) - 1
            if starts[index] == end:
                yield Match(self._tokens[index], length, rank, True)
            elif rest := self._trie.fewest_tokens(bytes(text[end : starts[index + 1]])):
                yield Match(rest[0], length, rank, False)
