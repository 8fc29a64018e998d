"""Caches the parts of closings that need no parser: how a lexeme ends, and how a text is spelled in tokens.

They are keyed by content, so all grammars over one vocabulary share them.
"""

from itertools import islice
from math import inf

from guiderail_shared.grammar.automaton import Automaton
from guiderail_shared.grammar.rules import Lexeme
from guiderail_shared.jit import Ints
from guiderail_shared.parser.finishing import finish, literal_endings
from guiderail_shared.tokens.trie import Trie

_MOST_BYTES = 4 << 20
_LITERALS = 256  # Of a larger enum, only the shortest are compared.
_BYTES_PER_ENTRY, _BYTES_PER_TOKEN = 200, 40


class ClosingPieces:
    """The endings and spellings of one vocabulary. `size` estimates their bytes. Past a few MiB they are dropped."""

    def __init__(self, trie: Trie) -> None:
        self.trie = trie
        self.forget()

    def forget(self) -> None:
        self.size = 0
        self._endings: dict[tuple[bytes, int], bytes] = {}
        self._literals: dict[tuple[bytes, int], bytes] = {}
        self._spellings: dict[bytes, tuple[int, ...]] = {}

    def ending(self, lexeme: Lexeme, state: int, length: int, padding: Ints) -> bytes:
        """Return what `finish` does, for a lexeme that is not distinct and no multiple."""
        automaton, bounds = lexeme.automaton, lexeme.length
        if bounds is None or length >= bounds.least:
            text = self._endings.get((automaton.digest, state))
            if text is None:
                text = finish(Lexeme(automaton), (state, 0), padding=padding)
                self._make_room(len(text))
                self._endings[automaton.digest, state] = text
            if bounds is None or length + len(text) <= bounds.most:  # Then the bounds rule out none of its bytes.
                return text
        return finish(lexeme, (state, length), padding=padding)

    def literal(self, automaton: Automaton, state: int) -> bytes:
        """Choose the text that finishes a set of literals. `positive` is longer than `N/A`, and yet fewer tokens."""
        text = self._literals.get((automaton.digest, state))
        if text is None:
            text, *others = islice(literal_endings(automaton, state), _LITERALS)
            if others:
                text = min(text, *others, key=lambda option: len(self.trie.fewest_tokens(option)) or inf)
            self._make_room(len(text))
            self._literals[automaton.digest, state] = text
        return text

    def spelling(self, text: bytes) -> tuple[int, ...]:
        """Return the fewest tokens that spell a text. There are none if it has no spelling."""
        tokens = self._spellings.get(text)
        if tokens is None:
            tokens = tuple(self.trie.fewest_tokens(text))
            self._make_room(len(text) + _BYTES_PER_TOKEN * len(tokens))
            self._spellings[text] = tokens
        return tokens

    def _make_room(self, size: int) -> None:
        """Count one more entry, after dropping the others if it would pass the limit."""
        if self.size + _BYTES_PER_ENTRY + size > _MOST_BYTES:
            self.forget()
        self.size += _BYTES_PER_ENTRY + size
