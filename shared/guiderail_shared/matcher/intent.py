"""Tells, from the lexemes being read, which banned tokens show that the model meant to end a value or to outgrow it.

After `40` in `{"width": 40`, a model that has more to say writes `,`. If no other key may follow, a plain mask leaves
it the next likeliest token, which is `0`, and then `0` again. But the comma says that the number is over.

    text so far       allowed tokens that end the value   banned tokens that vote to end it
    {"width": 40      any that starts with no digit       any that starts with no digit, and a stop token
    {"city": "Lima    any that starts with "              a stop token
    {"ids": [1]       any that starts with ) ] or }       any that starts with ) ] or }, and a stop token

If `city` has a `maxLength` of 6, its intent also has an overflow: the tokens that a string with no limit could take.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from guiderail_shared.grammar.automaton import ACCEPTS
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.masks.builder import MaskBuilder
from guiderail_shared.masks.reach import Reach, ReachCache
from guiderail_shared.parser.earley import Thread


@cache
def _set_of(members: bytes | range) -> int:
    return sum(1 << byte for byte in members)


# Tokens are grouped by their first byte. Two more groups hold those that have no text.
STOP, SPECIAL = 256, 257
CLOSERS = b")]}"

_BLANKS, _QUOTE, _DIGITS = _set_of(b" \t\n\r"), _set_of(b'"'), _set_of(b"0123456789")
_SYMBOL_BLOCKS = _set_of(b"\xe2\xe3\xef")  # These start the UTF-8 of dashes, curly quotes and CJK punctuation.
_LETTERS = _set_of(range(0x41, 0x5B)) | _set_of(range(0x61, 0x7B)) | _set_of(range(0x80, 0x100)) & ~_SYMBOL_BLOCKS
_SENTENCE_ENDS = _set_of(b".!?\n\r\xe3\xef")
_COLON, _COMMA, _CLOSERS, _BYTES = _set_of(b":"), _set_of(b","), _set_of(CLOSERS), _set_of(range(256))
_RUNS = [next((run for run in (_DIGITS, _LETTERS) if run >> byte & 1), 0) for byte in range(256)]
_BYTES_PER_INTENT, _BYTES_PER_THREAD = 300, 150


class Intent(NamedTuple):
    """What the model may mean by a banned token in one state. `enders` and `voters` are bit sets of token groups."""

    enders: int = 0  # An allowed token of these groups ends the value that is being read.
    voters: int = 0  # A banned token of these groups is a vote to end it.
    overflows: tuple[Reach, ...] = ()  # What the value could go on with, but for its greatest length.
    is_layout: bool = False  # Whether only JSON's whitespace and a key's quote or colon can come, which bend no value.


def run_of(text: bytes) -> int:
    """Return, as a bit set, the bytes that would go on with the number or the word in which a text ends.

    A lone comma is a run too.
    """
    if text == b",":
        return _COMMA
    return _RUNS[text[-1]] if text else 0


class Intents:
    """Keeps intents by what is being read, so that all grammars over one vocabulary share them.

    `size` estimates their bytes.
    """

    def __init__(self, masks: MaskBuilder) -> None:
        self._masks = masks
        self.forget()

    def forget(self) -> None:
        self.size = 0
        self._known: dict[tuple[object, ...], Intent] = {}

    def at(self, threads: tuple[Thread, ...], run: int) -> Intent:
        """Return what `intent_at` does."""
        key = run, *[(item.lexeme.digest, state, length) for item, state, length, _ in threads]
        if (intent := self._known.get(key)) is None:
            intent = self._known[key] = intent_at(threads, run, self._masks.reaches)
            self.size += _BYTES_PER_INTENT + _BYTES_PER_THREAD * len(threads)
        return intent


def intent_at(threads: tuple[Thread, ...], run: int, reaches: ReachCache) -> Intent:
    """Work out the intent of a state, where `run` is `run_of` the text so far."""
    lookahead = _lookahead(threads, run & ~_COMMA)
    is_layout = run != _COMMA and _is_layout(threads, lookahead)  # After `1,` the model may mean to write `250`.
    return Intent(*_enders_and_voters(lookahead, run & ~_COMMA), tuple(_overflows(threads, reaches)), is_layout)


class _Lookahead(NamedTuple):
    """What the lexemes of a state can read next."""

    onward: int  # The bytes with which the lexemes that have begun can go on.
    fresh: int  # Those that begin another.
    may_end: bool  # Whether one that has begun can end here.
    quotes: int  # The quotation marks that would end one.


def _lookahead(threads: tuple[Thread, ...], run: int) -> _Lookahead:
    onward, fresh, may_end, quotes = 0, 0, False, 0
    for item, state, length, _ in threads:
        automaton, bounds = item.lexeme.automaton, item.lexeme.length
        accepts = bool(automaton.flags[state] & ACCEPTS) and (bounds is None or length >= bounds.least)
        may_have_looped = run & item.first_bytes and (accepts or len(threads) == 1)  # Back to its first state.
        if state or length or may_have_looped:
            onward |= automaton.next_bytes(state)
            for quote in b"\"'":
                quotes |= (onward >> quote & 1 and automaton.ends_with(state, quote)) << quote
            may_end |= accepts
        else:
            fresh |= item.first_bytes
    return _Lookahead(onward, fresh, may_end, quotes)


@lru_cache(maxsize=1024)
def _enders_and_voters(lookahead: _Lookahead, run: int) -> tuple[int, int]:
    """Choose the groups that end a value, and those that vote to, by the kind of value that is being read."""
    onward = lookahead.onward
    is_in_value = onward & ~(_BLANKS | _QUOTE)
    if is_in_value and lookahead.may_end:  # Such as a JSON number or a terminal.
        return (_BYTES & ~onward) | 1 << STOP | 1 << SPECIAL, _breaks(onward) | 1 << STOP
    if is_in_value and lookahead.quotes:  # The model knows how to end a string. Any other banned byte is part of it.
        return lookahead.quotes, 1 << STOP
    if onward & run and (exits := onward & ~run & ~_DIGITS):  # A number or a word within a regex, as in `[0-9]+ kg`.
        joiners = _set_of(b".eE" if run == _DIGITS else b" ")
        if exits & ~joiners:
            return exits & ~joiners, _breaks(onward) | 1 << STOP
        return exits, (_breaks(onward) & ~_COMMA) | 1 << STOP  # The comma of `1,250.00` is not its point.
    if not (onward | lookahead.fresh) & _LETTERS:  # Between values, stopping or a wrong bracket means to close.
        return _CLOSERS, _CLOSERS | 1 << STOP
    return 0, 0


def _breaks(onward: int) -> int:
    """Return the bytes that break off a value which could go on with `onward`, and do not just misspell its rest."""
    misspellings = _DIGITS if onward & _DIGITS else 0
    if onward & _LETTERS & ~_set_of(b"eE"):  # It has words. An exponent is none.
        if onward & _set_of(b" "):  # Prose goes on past a comma or an apostrophe that it may not hold.
            return _SENTENCE_ENDS & ~onward
        misspellings |= _LETTERS | (_set_of(b" -_") if onward & _set_of(b"-_") else 0)
    return _BYTES & ~onward & ~misspellings


def _overflows(threads: tuple[Thread, ...], reaches: ReachCache) -> Iterator[Reach]:
    """Yield the reach that each lexeme near its greatest length would have without that limit."""
    for item, state, length, _ in threads:
        lexeme = item.lexeme
        if lexeme.length and length >= lexeme.length.least and reaches.situation(lexeme, state, length)[3] < UNBOUNDED:
            yield reaches.unbounded_reach(lexeme.automaton, state)


def _is_layout(threads: tuple[Thread, ...], lookahead: _Lookahead) -> bool:
    """Tell whether only JSON's whitespace and a key's quote or colon can come next.

    No string holds a raw line break, so a quote beside one is punctuation. A key's literal has no first quote.
    """
    if lookahead.may_end or (lookahead.onward | lookahead.fresh) & ~_BLANKS not in (_QUOTE, _COLON):
        return False
    is_key = all(item.lexeme.automaton.is_tree and not item.first_bytes & _QUOTE for item, *_ in threads)
    return is_key or bool(lookahead.onward & _set_of(b"\n"))
