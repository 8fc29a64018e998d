"""Follows one reply through a snapshot, token by token.

Its state is immutable: the lexemes being read, and the parser's row if one has just ended. `copy.copy` therefore forks
a matcher in constant time, and keeping a copy is how to roll back.
"""

from shared.automaton import ACCEPTS, DEAD, TICKS
from shared.jit import Bits
from shared.masks import Masks
from shared.parser import Ending, Row, Thread
from shared.snapshot import Snapshot
from shared.vocabulary import Vocabulary

_MID_LEXEME = Row()
_ENDED = Row(complete=True)

State = tuple[tuple[Thread, ...], Row]


class BannedTokenError(ValueError):
    """The grammar does not allow this token here."""


class Matcher:
    def __init__(self, snapshot: Snapshot, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._masks = Masks.of(vocabulary)
        self._row = self._masks.start(snapshot)
        self._threads = self._row.threads

    @property
    def is_complete(self) -> bool:
        """Whether the text may end here."""
        return self._row.complete

    @property
    def is_finished(self) -> bool:
        """Whether the text must end here."""
        return not self._threads and not self._row.specials

    def mask(self) -> Bits:
        """Read-only words in which token `t` is allowed if `bits[t >> 5] >> (t & 31) & 1`."""
        bits, doubtful = self._masks.mask(self._threads, self._row)
        if banned := [token for token in doubtful if self._after(token) is None]:
            bits = bits.copy()
            for token in banned:
                bits[token >> 5] &= 0xFFFFFFFF ^ (1 << (token & 31))
            bits.flags.writeable = False
        return bits

    def accept(self, token_id: int) -> None:
        """Move past a token. A banned one raises and changes nothing."""
        state = self._after(token_id) if 0 <= token_id < len(self._vocabulary.tokens) else None
        if state is None:
            raise BannedTokenError(f"the grammar does not allow token {token_id} here")
        self._threads, self._row = state
        self._masks.stay_within_limit()

    def _after(self, token: int) -> State | None:
        if token in self._vocabulary.stop_tokens and self._row.complete:
            return (), _ENDED
        threads, row = self._read(self._vocabulary.tokens[token])
        # An added token that has text can be read both ways.
        if places := [place for name, place in self._row.specials if self._vocabulary.named[name] == token]:
            whole = self._masks.parser.row(places)
            threads += whole.threads
            row = Row((), row.specials + whole.specials, row.complete or whole.complete)
        return (threads, row) if threads or row.specials or row.complete else None

    def _read(self, text: bytes) -> State:
        threads, row = self._threads if text else (), _MID_LEXEME
        for byte in text:
            going, endings = _step(threads, byte)
            row = self._masks.parser.after(tuple(endings)) if endings else _MID_LEXEME
            threads = tuple(dict.fromkeys([*going, *row.threads])) if going else row.threads
        return threads, row


def _step(threads: tuple[Thread, ...], byte: int) -> tuple[list[Thread], list[Ending]]:
    """The threads that can go on after a byte, and the items that can end with it."""
    going: list[Thread] = []
    endings: dict[Ending, None] = {}
    for item, state, length, text in threads:
        lexeme = item.lexeme
        automaton, bounds = lexeme.automaton, lexeme.length
        state = automaton.step(state, byte)
        if state == DEAD:
            continue
        flags = automaton.flags[state]
        if bounds is not None:
            length = bounds.bump(length) if flags & TICKS else length
            if not bounds.admits(length, state):
                continue
        if lexeme.taken is not None:
            text += bytes([byte])
            if flags & ACCEPTS and (text in lexeme.taken or text in item.place.tally.texts):
                continue
        if flags & ACCEPTS and (bounds is None or length >= bounds.least):
            endings[item, text] = None
        if automaton.continues(state):
            going.append((item, state, length, text))
    return going, list(endings)
