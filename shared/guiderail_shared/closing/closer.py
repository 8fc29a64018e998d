"""Finds a cheap way to complete any text of a grammar, in as few tokens as can spell it.

It takes the lexeme that the estimates favour and asks the real parser what follows, until the text may end. Take an
object that requires a `name`, and an `age` of at least 18:

    text so far                lexemes of the closing
    {"name": "Al               "   ,"   age"   :   18   }      It ends the string, and adds only what is required
    {"name": "Al", "age": 1    8   }

The text is then spelled as a whole, so one token may span two lexemes. A poor estimate can make a closing long, or
missing, but never invalid. Choices are kept by parser row, so the closings of successive states share all but their
first lexeme.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import inf

from guiderail_shared.closing.estimates import Estimates
from guiderail_shared.closing.pieces import ClosingPieces
from guiderail_shared.jit import Ints
from guiderail_shared.parser.earley import EarleyRow, Parser, Thread
from guiderail_shared.parser.finishing import finish, padding_ranks
from guiderail_shared.tokens.token_sets import plainest
from guiderail_shared.tokens.vocabulary import SPECIAL_MARK, Vocabulary
from guiderail_shared.unique_items.sets import ParseState, UniqueItems

_LEXEMES_PER_TOKEN = 4  # A closing with more lexemes than this for each token of its budget is given up.
_BYTES_PER_ROW = 300

_Step = tuple[bytes, ParseState]


@lru_cache(maxsize=4)
def _padding(vocabulary: Vocabulary) -> Ints:
    return padding_ranks(vocabulary.tokens)


class PostponedError(Exception):
    """The search for a closing has done the work that it was allowed. Asking again goes on from there."""


class Closer:
    """Finds the closings of one grammar, and caches their steps. `size` estimates its bytes."""

    def __init__(self, parser: Parser, costs: Sequence[int], vocabulary: Vocabulary, pieces: ClosingPieces) -> None:
        self.size = 0
        self._parser, self._sets = parser, UniqueItems.of(parser)
        self._estimates = Estimates(parser.rules, costs)
        self._vocabulary, self._pieces = vocabulary, pieces
        self._padding = _padding(vocabulary)
        self._steps: dict[ParseState, _Step | None] = {}
        self._rests: dict[ParseState, memoryview] = {}  # All of the text from there, once a closing has come through.

    def tokens(self, at: ParseState, budget: int, work: float = inf) -> tuple[int, ...] | None:
        """Return tokens that complete the text, or None if none were found. They may be more than the budget.

        Raises `PostponedError` once it has weighed more than `work` lexemes and used texts.
        """
        if at.row.complete:
            return ()
        path, step = list[_Step](), self._step(at, budget)
        while step and len(path) < _LEXEMES_PER_TOKEN * budget:
            path.append(step)
            at = step[1]
            if at.row.complete or at in self._rests:
                return self._spell(self._joined(path))
            if at not in self._steps:
                if work < 0:
                    raise PostponedError
                work -= len(at.threads) + sum([len(item.bans.kinds) for item, _, _, _ in at.threads if item.bans])
                self._steps[at] = self._step(at)
                self.size += _BYTES_PER_ROW
                if at.open_sets:
                    work -= at.candidates
                    self.size += sum(reader.size for _, reader in at.open_sets)
            step = self._steps[at]
        return None

    def _joined(self, path: list[_Step]) -> bytes:
        """Join the text of a path to what is known to follow it.

        It is kept, or a deep reply would walk it each time.
        """
        rest = self._rests.get(path[-1][1], b"")
        if len(path) == 1:
            return path[0][0] + rest
        whole, offset = memoryview(joined := b"".join([*(text for text, _ in path), rest])), 0
        for text, at in path[:-1]:
            offset += len(text)
            self._rests[at] = whole[offset:]
        self.size += len(whole) + _BYTES_PER_ROW * len(path)
        return joined

    def _step(self, at: ParseState, budget: float = inf) -> _Step | None:
        """Take the cheapest way on. If that leaves a set nothing but to repeat an item, take the set's way out."""
        if not (cheapest := self._cheapest(at.threads, at.row, budget)):
            return None
        text, row = cheapest
        if not self._sets or text.startswith(SPECIAL_MARK) or not (at.open_sets or b"[" in text):
            return text, ParseState(row.threads, row)
        if (onward := self._sets.after(at, text)).is_alive:
            return text, onward
        way_out = self._sets.way_out(at)
        return (way_out, self._sets.read(at, way_out)) if way_out else None

    def _cheapest(self, threads: tuple[Thread, ...], row: EarleyRow, budget: float) -> tuple[bytes, EarleyRow] | None:
        """Choose the most promising lexeme or special token. Return None if even that is hopeless within the budget."""
        least, best = budget * self._pieces.trie.depth, None
        needs_estimate = budget < inf or len(threads) > 1 or row.specials
        for item, state, length, read in threads:
            if (rest := self._estimates.to_end(item.position) if needs_estimate else 0) < least:
                if item.bans or item.lexeme.multiples:
                    text = finish(item.lexeme, (state, length), read, item.bans, self._padding)
                else:
                    text = self._pieces.ending(item.lexeme, state, length, self._padding)
                if text and rest + len(text) <= least - (best is not None):
                    least, best = rest + len(text), (item, state, read, text)
        if row.specials:
            name, position = min(row.specials, key=lambda special: self._estimates.to_end(special[1]))
            if self._estimates.to_end(position) < least:
                return SPECIAL_MARK + name.encode() + SPECIAL_MARK, self._parser.row([position])
        if best is None:
            return None
        item, state, read, text = best
        if item.lexeme.automaton.is_tree and not item.lexeme.length and not item.bans:
            text = self._pieces.literal(item.lexeme.automaton, state)
        return text, self._parser.after([(item, read + text)]) if item.bans else self._parser.after_any_text((item,))

    def _spell(self, text: bytes) -> tuple[int, ...] | None:
        """Spell a text, with the special tokens that are marked in it, in the fewest tokens.

        Return None if it has no spelling.
        """
        if SPECIAL_MARK not in text:
            return self._pieces.spelling(text) or None
        tokens: list[int] = []
        for index, part in enumerate(text.split(SPECIAL_MARK)):
            spelled = (plainest(self._vocabulary, part.decode()),) if index % 2 else self._pieces.spelling(part)
            if part and not spelled:
                return None
            tokens += spelled
        return tuple(tokens)
