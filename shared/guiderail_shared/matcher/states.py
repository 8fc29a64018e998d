"""The states of one grammar over one vocabulary: interned, and each remembering its mask and where its tokens lead.

A step that has been taken before is a look-up. A new one runs the token's bytes through the lexemes being read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from guiderail_shared.closing.closer import Closer
from guiderail_shared.closing.pieces import ClosingPieces
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.masks.builder import Mask, MaskBuilder
from guiderail_shared.parser.earley import EarleyRow, Parser, Thread
from guiderail_shared.parser.reading import MID_LEXEME, read_text
from guiderail_shared.tokens.token_sets import holds, members
from guiderail_shared.tokens.vocabulary import Vocabulary
from guiderail_shared.unique_items.sets import OpenSet, ParseState, UniqueItems

_ENDED = EarleyRow(complete=True)
_BYTES_PER_STATE, _BYTES_PER_STEP, _BYTES_PER_TOKEN = 600, 80, 40


class Jump(NamedTuple):
    """Forced text in its natural tokens. The `tail` could merge with what follows, so it is only likely."""

    tokens: tuple[int, ...]
    tail: tuple[int, ...]


@dataclass(eq=False, slots=True)
class GrammarState:
    """A point in a reply, with all that has been computed for it.

    It is the lexemes being read, the parser's row if one has just ended, and the sets that are open. The rest is
    cached.
    """

    threads: tuple[Thread, ...]
    row: EarleyRow
    open_sets: tuple[OpenSet, ...] = ()
    mask: Mask | None = None
    jump: Jump | None = None
    closing: tuple[int, ...] | None = None
    signature: tuple[int, int] | None = None  # Hashes of its lexemes and of their positions, for drafts to learn by.
    onward: dict[int, "GrammarState"] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        """Whether the text must end here."""
        return not self.threads and not self.row.specials


class GrammarStates:
    """Interns one grammar's states, and computes what each caches. Callers look in the state first.

    `on_resize` is called whenever `size` may change, and when the states are freed.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        vocabulary: Vocabulary,
        masks: MaskBuilder,
        pieces: ClosingPieces,
        on_resize: Callable[[], None],
    ) -> None:
        self._rules, self._costs, self._vocabulary = snapshot.rules, snapshot.costs, vocabulary
        self._texts, self._stop_tokens = vocabulary.tokens, vocabulary.stop_tokens
        self._masks, self._pieces, self._on_resize = masks, pieces, on_resize
        self._states: dict[object, GrammarState] = {}
        self.forget()

    def __del__(self) -> None:
        # States lead back to each other. Left to the cycle collector, they would pile up and lengthen its pauses.
        self._unlink()

    @property
    def size(self) -> int:
        closer, sets = self._closer, self._sets
        return self._size + self.parser.size + (closer.size if closer else 0) + (sets.size if sets else 0)

    def forget(self) -> None:
        """Empty all of this grammar's caches. States in use stay valid, and only lose what they remembered."""
        self._unlink()
        self._size = 0
        self._states = {}
        self.parser = Parser(self._rules)
        self._sets = UniqueItems.of(self.parser)
        self._start: GrammarState | None = None
        self._closer: Closer | None = None

    def start(self) -> GrammarState:
        if self._start is None:
            self._on_resize()
            row = self.parser.start()
            self._start = self._state(row.threads, row)
        return self._start

    def mask(self, state: GrammarState) -> Mask:
        """Compute a state's exact mask, and keep it in the state."""
        self._on_resize()
        mask = self._masks.mask(self.parser, state.threads, state.row)
        banned = [token for token in mask.doubtful if not self._read(state, token)] if mask.doubtful else []
        if self._sets:
            at = ParseState(state.threads, state.row, state.open_sets)
            banned += self._sets.banned(at, mask.bits(), self._vocabulary, self._masks.trie)
        if banned:
            mask = self._masks.without_tokens(mask, banned)
            self._size += mask.many.nbytes
        if state.row.specials and (sets := {name for name, _ in state.row.specials} - self._vocabulary.named.keys()):
            mask = self._masks.with_tokens(mask, [members(self._vocabulary, name) for name in sets])
            self._size += mask.many.nbytes
        state.mask = mask
        self._size += len(mask.few)
        return mask

    def after(self, state: GrammarState, token: int) -> GrammarState | None:
        """Compute the state after a token, and keep it in `state.onward`. Return None if the token is banned."""
        self._on_resize()
        if not (0 <= token < len(self._texts) and (read := self._read(state, token))):
            return None
        self._size += _BYTES_PER_STEP
        following = state.onward[token] = self._state(*read)
        return following

    def closing(self, state: GrammarState, budget: int, work: float) -> tuple[int, ...] | None:
        """Compute a state's closing as `Closer.tokens` does, and keep it in the state."""
        if self._closer is None:
            self._closer = Closer(self.parser, self._costs, self._vocabulary, self._pieces)
        self._on_resize()
        state.closing = self._closer.tokens(ParseState(state.threads, state.row, state.open_sets), budget, work)
        self._size += _BYTES_PER_TOKEN * len(state.closing or ())
        return state.closing

    def remember(self, state: GrammarState, jump: Jump) -> None:
        """Keep a jump in its state, and count its bytes."""
        state.jump = jump
        self._size += _BYTES_PER_TOKEN * (len(jump.tokens) + len(jump.tail))
        self._on_resize()

    def _unlink(self) -> None:
        self._on_resize()
        for state in self._states.values():
            state.mask = state.jump = state.closing = None
            state.onward.clear()

    def _state(self, threads: tuple[Thread, ...], row: EarleyRow, open_sets: tuple[OpenSet, ...] = ()) -> GrammarState:
        key = threads, row.specials, row.complete, open_sets
        state = self._states.get(key)
        if state is None:
            state = self._states[key] = GrammarState(threads, row, open_sets)
            self._size += sum(open_set.reader.size for open_set in open_sets) if open_sets else 0
            self._size += _BYTES_PER_STATE + 100 * len(threads) + (len(threads[0][3]) if threads else 0)
        return state

    def _read(
        self, state: GrammarState, token: int
    ) -> tuple[tuple[Thread, ...], EarleyRow, tuple[OpenSet, ...]] | None:
        """Run a token through the parser. Return the parts of the next state, or None if no parse survives."""
        text = self._texts[token]
        open_sets: tuple[OpenSet, ...] = ()
        if text and self._sets:
            threads, row, open_sets = self._sets.after(ParseState(state.threads, state.row, state.open_sets), text)
        elif text:
            threads, row = read_text(self.parser, state.threads, text)
        else:
            threads, row = (), _ENDED if token in self._stop_tokens and state.row.complete else MID_LEXEME
        # An added token that has text can be read both ways.
        specials = state.row.specials
        if specials and (positions := [to for name, to in specials if holds(self._vocabulary, name, token)]):
            whole = self.parser.row(positions)
            threads, row = (
                threads + whole.threads,
                EarleyRow((), row.specials + whole.specials, row.complete or whole.complete),
            )
        return (threads, row, open_sets) if threads or row.specials or row.complete else None
