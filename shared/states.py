"""The states of one grammar over one vocabulary: interned, and each remembering its mask and where its tokens lead.

A step that has been taken before is a look-up. A new one runs the token's bytes through the lexemes being read.
"""

from dataclasses import dataclass, field

from shared.automaton import ACCEPTS, DEAD, TICKS
from shared.distinct import SPENT
from shared.masks import Mask, Masks
from shared.parser import Ending, Parser, Row, Thread
from shared.snapshot import Snapshot
from shared.vocabulary import Vocabulary

_MID_LEXEME = Row()
_ENDED = Row(complete=True)
_BYTES_PER_STATE, _BYTES_PER_STEP = 600, 80


@dataclass(eq=False, slots=True)
class State:
    """The lexemes being read, and the parser's row if one has just ended."""

    threads: tuple[Thread, ...]
    row: Row
    mask: Mask | None = None
    onward: dict[int, "State"] = field(default_factory=dict)


class States:
    def __init__(self, snapshot: Snapshot, vocabulary: Vocabulary, masks: Masks) -> None:
        self._rules = snapshot.rules
        self._texts, self._stop_tokens, self._named = vocabulary.tokens, vocabulary.stop_tokens, vocabulary.named
        self._masks = masks
        self._states: dict[object, State] = {}
        self.forget()

    @property
    def size(self) -> int:
        return self._size + self._parser.size

    def forget(self) -> None:
        """States in use stay valid. They only lose what they remembered."""
        for state in self._states.values():
            state.mask = None
            state.onward.clear()
        self._size = 0
        self._states = {}
        self._parser = Parser(self._rules)
        self._start: State | None = None

    def start(self) -> State:
        if self._start is None:
            row = self._parser.start()
            self._start = self._state(row.threads, row)
        return self._start

    def mask(self, state: State) -> Mask:
        mask = self._masks.mask(self._parser, state.threads, state.row)
        if banned := [token for token in mask.doubtful if not self._read(state, token)]:
            mask = self._masks.without(mask, banned)
            self._size += mask.many.nbytes
        state.mask = mask
        self._size += len(mask.few)
        return mask

    def after(self, state: State, token: int) -> State | None:
        if not (0 <= token < len(self._texts) and (read := self._read(state, token))):
            return None
        self._size += _BYTES_PER_STEP
        following = state.onward[token] = self._state(*read)
        return following

    def _state(self, threads: tuple[Thread, ...], row: Row) -> State:
        key = threads, row.specials, row.complete
        state = self._states.get(key)
        if state is None:
            state = self._states[key] = State(threads, row)
            self._size += _BYTES_PER_STATE + 100 * len(threads) + (len(threads[0][3]) if threads else 0)
        return state

    def _read(self, state: State, token: int) -> tuple[tuple[Thread, ...], Row] | None:
        text = self._texts[token]
        if text:
            threads, row = self._read_text(state.threads, text)
        else:
            threads, row = (), _ENDED if token in self._stop_tokens and state.row.complete else _MID_LEXEME
        # An added token that has text can be read both ways.
        if state.row.specials and (places := [to for name, to in state.row.specials if self._named[name] == token]):
            whole = self._parser.row(places)
            threads, row = (
                threads + whole.threads,
                Row((), row.specials + whole.specials, row.complete or whole.complete),
            )
        return (threads, row) if threads or row.specials or row.complete else None

    def _read_text(self, threads: tuple[Thread, ...], text: bytes) -> tuple[tuple[Thread, ...], Row]:
        going: list[Thread] = []
        endings: dict[int, dict[Ending, None]] = {}  # By the count of bytes that are left.
        while True:
            first = 1 << text[0]
            for thread in threads:
                if thread[1] or thread[0].first_bytes & first:
                    _run(thread, text, going, endings)
            if not endings:
                return tuple(dict.fromkeys(going) if len(going) > 1 else going), _MID_LEXEME
            left = max(endings)
            row = self._parser.after(tuple(endings.pop(left)))
            if not left:
                return tuple(dict.fromkeys((*going, *row.threads))) if going else row.threads, row
            threads, text = row.threads, text[-left:]


def _run(thread: Thread, text: bytes, going: list[Thread], endings: dict[int, dict[Ending, None]]) -> None:
    """Note each point of the text at which the thread can end, and keep the thread if it can go on after all of it."""
    item, state, length, read = thread
    automaton, bounds, banned = item.lexeme.automaton, item.lexeme.length, item.bans
    step, flags, left = automaton.step, automaton.flags, len(text)
    for byte in text:
        state, left, ban = step(state, byte), left - 1, None
        if state == DEAD:
            return
        if bounds is not None and flags[state] & TICKS:
            length = bounds.bump(length)
        if banned is not None:
            read += bytes((byte,))
            if (ban := banned.kinds.get(read)) == SPENT:
                return
        if flags[state] & ACCEPTS and not ban and (bounds is None or bounds.least <= length <= bounds.most):
            endings.setdefault(left, {})[item, read] = None
    if automaton.continues(state) and (bounds is None or bounds.admits(length, state)):
        going.append((item, state, length, read))
