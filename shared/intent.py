"""Tells, from the lexemes being read, which banned tokens show that the model meant to end a value or to outgrow it.

After `40` in `{"width": 40`, a model that has more to say writes `,`. If no other key may follow, a plain mask leaves
it the next likeliest token, which is `0`, and then `0` again. But the comma says that the number is over.
"""

from typing import NamedTuple

from shared.automaton import ACCEPTS
from shared.bounds import UNBOUNDED
from shared.grammar import Lexeme
from shared.parser import Thread
from shared.reach import Reach, Reaches


def _set_of(members: bytes | range) -> int:
    return sum(1 << byte for byte in members)


# Tokens are grouped by their first byte. Two more groups hold those that have no text.
STOP, SPECIAL = 256, 257

_BLANKS, _QUOTE, _DIGITS = _set_of(b" \t\n\r"), _set_of(b'"'), _set_of(b"0123456789")
_SYMBOL_BLOCKS = _set_of(b"\xe2\xe3\xef")  # These start the UTF-8 of dashes, curly quotes and CJK punctuation.
_LETTERS = _set_of(range(0x41, 0x5B)) | _set_of(range(0x61, 0x7B)) | _set_of(range(0x80, 0x100)) & ~_SYMBOL_BLOCKS
_SENTENCE_ENDS = _set_of(b".!?\n\r\xe3\xef")
_COLON, _CLOSERS, _BYTES = _set_of(b":"), _set_of(b")]}"), _set_of(range(256))


class Intent(NamedTuple):
    """`enders` and `voters` are bit sets of token groups."""

    enders: int = 0  # An allowed token of these groups ends the value that is being read.
    voters: int = 0  # A banned token of these groups is a vote to end it.
    overflows: tuple[Reach, ...] = ()  # What the value could go on with, but for its greatest length.
    is_layout: bool = False  # Whether only JSON's whitespace and a key's quote or colon can come, which bend no value.


def run_of(text: bytes) -> int:
    """The bytes that would go on with the number or the word in which a text ends. None, if it ends in neither."""
    return next((run for run in (_DIGITS, _LETTERS) if text and run >> text[-1] & 1), 0)


def intent_at(threads: tuple[Thread, ...], run: int, reaches: Reaches) -> Intent:
    """`run` is `run_of` the text so far."""
    onward, fresh, may_end, is_quoted, overflows = 0, 0, False, False, list[Reach]()
    for item, state, length, _ in threads:
        automaton, bounds = item.lexeme.automaton, item.lexeme.length
        is_long_enough = bounds is None or length >= bounds.least
        if bounds and is_long_enough and reaches.situation(item.lexeme, state, length)[3] < UNBOUNDED:
            overflows.append(reaches.reach(Lexeme(automaton), state, 0, reaches.root))
        accepts = is_long_enough and bool(automaton.flags[state] & ACCEPTS)
        may_have_looped = run & item.first_bytes and (accepts or len(threads) == 1)  # Back to its first state.
        if state or length or may_have_looped:
            for low, high, target in automaton.arcs(state):
                onward |= (2 << high) - (1 << low)
                is_quoted |= low == high == ord('"') and not automaton.continues(target)
            may_end |= accepts
        else:
            fresh |= item.first_bytes
    enders, voters = _ballot(onward, run, may_end, is_quoted)
    if not enders and not (onward | fresh) & _LETTERS:  # Between values, stopping or a wrong bracket means to close.
        enders, voters = _CLOSERS, _CLOSERS | 1 << STOP
    # No string holds a raw line break, so a quote beside one is punctuation, as is the quote of a literal.
    is_mark = onward >> ord("\n") & 1 or all(item.lexeme.automaton.is_tree for item, *_ in threads)
    is_layout = bool(is_mark) and not may_end and (onward | fresh) & ~_BLANKS in (_QUOTE, _COLON)
    return Intent(enders, voters, tuple(overflows), is_layout)


def _ballot(onward: int, run: int, may_end: bool, is_quoted: bool) -> tuple[int, int]:
    """The enders and the voters of a value, if one has begun. It can go on with the bytes in `onward`."""
    if not onward & ~(_BLANKS | _QUOTE):
        return 0, 0
    if may_end:
        return _BYTES & ~onward | 1 << STOP | 1 << SPECIAL, _breaks(onward) | 1 << STOP
    if is_quoted:  # The model knows how to end a string, so any other banned byte is part of the value.
        return _QUOTE, 1 << STOP
    # A regex is one lexeme. In `[0-9]+(\.[0-9]+)? kg`, a number ends where something other than its kind can come.
    exits = onward & ~run & ~_DIGITS if onward & run else 0
    return exits & ~_set_of(b".eE" if run == _DIGITS else b" ") or exits, _breaks(onward) | 1 << STOP


def _breaks(onward: int) -> int:
    """The bytes that break off a value which could go on with `onward`, and do not just misspell its rest."""
    has_words = onward & _LETTERS & ~_set_of(b"eE")  # An exponent is no word.
    if has_words and onward & _set_of(b" "):  # Prose goes on past a comma or an apostrophe that it may not hold.
        return _SENTENCE_ENDS & ~onward
    return _BYTES & ~onward & ~(_LETTERS if has_words else 0) & ~(_DIGITS if onward & _DIGITS else 0)
