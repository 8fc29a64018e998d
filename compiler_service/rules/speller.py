"""Follows a snapshot byte by byte, with no model's vocabulary."""

from collections.abc import Iterable
from dataclasses import replace
from math import inf

import numpy as np

from guiderail_shared.closing.estimates import rule_costs
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.masks import walk
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.matcher.states import GrammarState
from guiderail_shared.parser.reading import forced_text
from guiderail_shared.tokens.vocabulary import Vocabulary

END = 256
_LONGEST_CLOSING = 100_000
_WORK = 20_000  # Lexemes and used texts that one search for a closing may weigh.


def byte_vocabulary(snapshot: Snapshot) -> Vocabulary:
    """Make a vocabulary with a token for each byte, then `END`, then the tokens that the grammar names."""
    named = {name: END + 1 + index for index, name in enumerate(sorted(snapshot.special_names))}
    return Vocabulary([*(bytes([byte]) for byte in range(END)), *[b""] * (1 + len(named))], [END], named)


class Speller:
    """Matches a snapshot over `byte_vocabulary`, one immutable state at a time. Methods may raise `AmbiguityError`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._vocabulary = byte_vocabulary(snapshot)
        self._states = GrammarCache.of(self._vocabulary).states(
            replace(snapshot, costs=rule_costs(snapshot.rules)), self._vocabulary
        )
        self.names = snapshot.special_names
        self.start = self._states.start()

    def after(self, state: GrammarState, tokens: Iterable[int]) -> GrammarState | None:
        """Return the state after these tokens, or None if the grammar does not allow them."""
        for token in tokens:
            following = state.onward.get(token) or self._states.after(state, token)
            if following is None:
                return None
            state = following
        return state

    def read(self, state: GrammarState, text: str, offset: int) -> tuple[GrammarState, int] | None:
        """Read the token that is named at `offset`, or else one character. Return the new state and offset, if any."""
        for name, token in self._vocabulary.named.items():
            if text.startswith(name, offset) and (onward := self.after(state, [token])):
                return onward, offset + len(name)
        onward = self.after(state, text[offset].encode(errors="surrogatepass"))
        return (onward, offset + 1) if onward else None

    def accepts(self, text: str) -> bool:
        return self.after(self.start, [*text.encode(errors="surrogatepass"), END]) is not None

    def allowed(self, state: GrammarState) -> list[int]:
        """List the tokens that may come next, in order."""
        mask = state.mask or self._states.mask(state)
        bits = np.empty_like(mask.many)
        walk.fill(bits, mask.many, mask.few)
        return [int(token) for token in np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little"))]

    def literal_bytes(self, state: GrammarState) -> set[int]:
        """Return the bytes that go on with a literal, such as a declared key."""
        literals = ((item.lexeme.automaton, at) for item, at, *_ in state.threads if item.lexeme.automaton.is_tree)
        return {
            byte for automaton, at in literals for low, high, _ in automaton.arcs(at) for byte in range(low, high + 1)
        }

    def forced(self, state: GrammarState, most: int) -> bytes:
        """Return the bytes that must come next, up to `most` of them."""
        return forced_text(self._states.parser, state.threads, state.row, most)

    def closing(self, state: GrammarState, *, is_patient: bool = False) -> tuple[int, ...] | None:
        """Find a short way to finish the text. Unless `is_patient`, a long search raises `PostponedError`."""
        return self._states.closing(state, _LONGEST_CLOSING, inf if is_patient else _WORK)

    def text(self, tokens: Iterable[int]) -> str:
        names, texts = self._vocabulary.names, self._vocabulary.tokens
        return b"".join(names[token].encode() if token in names else texts[token] for token in tokens).decode()


def has_text(snapshot: Snapshot) -> bool:
    """Tell whether the search for a closing finds one from the start."""
    speller = Speller(snapshot)
    return speller.closing(speller.start, is_patient=True) is not None
