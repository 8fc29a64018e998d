"""Finds where the end of a seat's text has stood before, and what came next there.

It compares bytes, not tokens: `Maria` after a quote is another token than ` Maria` in a sentence. A hash table leads
from the last 1, 2, 3, 5, 8 and 16 bytes before a point to the token that starts there, so a look-up costs the same
however long the text is. A later entry overwrites an earlier one.

Each seat has a stretch of that table. A long text reaches into its neighbours', where entries are told apart by a tag.
"""

from typing import NamedTuple

import numpy as np

from decode_service.config import Capacity
from decode_service.engine.arrays import Record, lazy_zeros, mix
from decode_service.engine.seats import Seats
from decode_service.kernels.cpu.simd import prefetch
from guiderail_shared.jit import Bytes, Ints, Longs, inline_kernel, int64, kernel
from guiderail_shared.tokens.trie import FIRST, OWN_END, Trie, descend
from guiderail_shared.tokens.vocabulary import SPECIAL_MARK, Vocabulary

LENGTHS = (1, 2, 3, 5, 8, 16)
NO_MATCH = -1

_INNER_LEVELS = 4  # Points inside a prompt's tokens are entered under the shortest endings only.
_ENTRIES_PER_TOKEN = 32
_EXPECTED_TOKENS = 1_024  # Of a reply. A longer one overwrites more of its entries.
_MOST_ENTRIES = 1 << 23
_VALUE_BITS = 26  # An entry is a tag, a token, and a bit that says if it was one in the text.

Ending = tuple[int, int]  # The last 16 bytes of a text: the earlier eight and the later.


class LookupTables(NamedTuple):
    """The hash table, and the vocabulary as it needs it."""

    entries: Longs
    texts: Bytes  # Of all tokens, end to end.
    offsets: Ints  # Where each token's starts, and where the last one's ends.
    rests: Ints  # For each of those bytes, the longest token with which the rest of its own starts, or -1.


def lookup_tables(vocabulary: Vocabulary, trie: Trie, capacity: Capacity) -> LookupTables:
    """Make the tables, with room for as many tokens as can be running."""
    pieces = [text or SPECIAL_MARK for text in vocabulary.tokens]
    text, offsets = b"".join(pieces), np.cumsum([0, *map(len, pieces)], dtype=np.int32)
    entries = lazy_zeros((_size_for(capacity.slots),), np.int64)
    rests = _rests(trie.nodes, trie.tokens, text, offsets)
    return LookupTables(entries, np.frombuffer(bytearray(text), np.uint8), offsets, rests)


@inline_kernel
def index_text(lookup: LookupTables, seats: Seats, index: int) -> Ending:
    """Enter a seat's decided tokens in the table, and return the ending of their text."""
    seat, entries = seats.records[index], lookup.entries
    if not seat.index_size:
        seat.index_start = len(entries) // len(seats.records) * index
        seat.index_size = _size_for(min(seat.limit, seat.decided + _EXPECTED_TOKENS))
    ending = seat.earlier_bytes, seat.later_bytes
    for position in range(seat.indexed, seat.decided):
        token = seats.tokens[index, position]
        start, end = _text_of(lookup, token)
        for byte in range(start, end):
            if byte == start:
                _enter(entries, seat, ending, len(LENGTHS), token << 1 | 1)
            elif position < seat.prompt and lookup.rests[byte] >= 0:  # A reply spells alike what it repeats.
                _enter(entries, seat, ending, _INNER_LEVELS, lookup.rests[byte] << 1)
            ending = _with_byte(ending, lookup.texts[byte])
    seat.indexed, (seat.earlier_bytes, seat.later_bytes) = seat.decided, ending
    return ending


@inline_kernel
def with_token(lookup: LookupTables, ending: Ending, token: int) -> Ending:
    start, end = _text_of(lookup, token)
    for byte in range(start, end):
        ending = _with_byte(ending, lookup.texts[byte])
    return ending


@inline_kernel
def match(lookup: LookupTables, seat: Record, ending: Ending, level: int) -> int:
    """Find the token that last followed so many of an ending's bytes as `LENGTHS[level]`, or return `NO_MATCH`.

    The result is twice the token, and 1 more if the bytes ended between two tokens there.
    """
    place, tag = _place_and_tag(seat, ending, level)
    value = int64(lookup.entries[place & len(lookup.entries) - 1]) ^ tag
    return NO_MATCH if value >> _VALUE_BITS else value


@inline_kernel
def prefetch_matches(lookup: LookupTables, seat: Record, ending: Ending) -> None:
    """Start fetching the entries that `match` reads for an ending."""
    for level in range(len(LENGTHS)):
        prefetch(lookup.entries, _place_and_tag(seat, ending, level)[0] & len(lookup.entries) - 1)


@inline_kernel
def _enter(entries: Longs, seat: Record, ending: Ending, levels: int, value: int) -> None:
    for level in range(len(LENGTHS)):
        if level < levels:
            place, tag = _place_and_tag(seat, ending, level)
            entries[place & len(entries) - 1] = tag | value


@inline_kernel
def _place_and_tag(seat: Record, ending: Ending, level: int) -> tuple[int, int]:
    """Hash an ending's last bytes. The tag includes the serial, so what another sequence has entered is never found."""
    (earlier, later), length = ending, LENGTHS[level]
    key = mix(earlier if length > 8 else length, later if length >= 8 else later & (1 << 8 * length) - 1)
    return seat.index_start + (key & seat.index_size - 1), (key >> _VALUE_BITS ^ seat.serial) << _VALUE_BITS


@inline_kernel
def _with_byte(ending: Ending, byte: int) -> Ending:
    earlier, later = ending
    return earlier << 8 | later >> 56 & 0xFF, later << 8 | int64(byte)


@inline_kernel
def _text_of(lookup: LookupTables, token: int) -> tuple[int, int]:
    """Return where a token's bytes are. A prompt may have one that only the model's embedding knows, which has none."""
    last = len(lookup.offsets) - 1
    return int64(lookup.offsets[min(token, last)]), int64(lookup.offsets[min(token + 1, last)])


@inline_kernel
def _size_for(tokens: int) -> int:
    size = 1
    while size < min(_ENTRIES_PER_TOKEN * tokens, _MOST_ENTRIES):
        size *= 2
    return size


@kernel()
def _rests(nodes: Ints, ranked: Ints, text: bytes, offsets: Ints) -> Ints:
    rests = np.full(len(text), -1, np.int32)
    for token in range(len(offsets) - 1):
        for start in range(offsets[token] + 1, offsets[token + 1]):
            node = 0
            for at in range(start, offsets[token + 1]):
                node = descend(nodes, node, text, at, at + 1)
                if not node:
                    break
                if nodes[node, FIRST] < nodes[node, OWN_END]:
                    rests[start] = ranked[nodes[node, FIRST]]
    return rests
