"""Answers the engine's questions about a snapshot. States never change, so looking ahead needs no fork or rollback."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from tokenizers import Tokenizer

from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.engine.structured.redirects import Redirect, Redirects
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.jit import Bits
from guiderail_shared.masks.builder import Mask
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.matcher.intent import STOP, Intent, run_of
from guiderail_shared.matcher.states import GrammarState, Jump
from guiderail_shared.parser.reading import forced_text
from guiderail_shared.tokens.vocabulary import Vocabulary

Encode = Callable[[str], list[int]]  # The model's own tokenizer, adding no special tokens.

_JUMP_BYTES = 512
_FORCED_TEXTS = 1024  # How many are kept with their tokens.
_CLOSING_WORK = 1_000  # Lexemes and used texts that one call may weigh, which takes about 20 ms.
_NO_JUMP = Jump((), ())


def plain_encoder(tokenizer: Tokenizer) -> Encode:
    """Make the encoder for forced text. It changes the tokenizer, to spell a special token's name as plain text."""
    tokenizer.encode_special_tokens = True
    # Grammars share most of their forced texts, such as their keys.
    return lru_cache(_FORCED_TEXTS)(lambda text: tokenizer.encode(text, add_special_tokens=False).ids)


def continuation(text: str, encode: Encode, texts: Sequence[bytes]) -> list[int]:
    """Tokenize a text that goes on from another. It gives nothing unless the tokens' `texts` spell it exactly."""
    for context in ("", "\n"):  # SentencePiece puts a space before what comes first.
        tokens, left = encode(context + text), text.encode()
        for start in reversed(range(len(tokens))):
            piece = texts[tokens[start]]
            if not piece or not left.endswith(piece):
                break
            if not (left := left[: -len(piece)]):
                return tokens[start:]
    return []


class EngineGrammar:
    """Gives the mask, the forced text and the closing of any state of one snapshot.

    Without `encode`, nothing is forced. `counts` gathers figures for the metrics.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        vocabulary: Vocabulary,
        encode: Encode | None,
        pool: MaskPool,
        redirects: Redirects,
        counts: Counter[str],
    ) -> None:
        self.snapshot = snapshot
        self._texts, self._encode, self._pool, self._counts = vocabulary.tokens, encode, pool, counts
        self._stop_tokens, self._redirects = vocabulary.stop_tokens, redirects
        self._cache = GrammarCache.of(vocabulary)
        self._states = self._cache.states(snapshot, vocabulary)

    def is_stop(self, token: int) -> bool:
        return token in self._stop_tokens

    def ends_in_digit(self, token: int | None) -> bool:
        return token is not None and self._texts[token][-1:].isdigit()

    def run_after(self, previous: int | None) -> int:
        """Return the bytes that would go on with the number or the word in which the `previous` token ends."""
        return 0 if previous is None else run_of(self._texts[previous])

    def start(self) -> GrammarState:
        return self._states.start()

    def after(self, state: GrammarState, tokens: Iterable[int]) -> GrammarState | None:
        """Return the state that these tokens lead to, or None if one is banned."""
        for token in tokens:
            if (following := state.onward.get(token)) is None:
                following = self._states.after(state, token)
                self._cache.count_miss()
                if following is None:
                    return None
            state = following
        return state

    def mask(self, state: GrammarState) -> Mask:
        """Return the mask of a row that is about to be sampled, and count the look-up."""
        self._counts["state_hit"] += state.mask is not None
        return self._mask(state)

    def redirect(self, state: GrammarState, previous: int | None) -> Redirect | None:
        """Find the banned tokens to sample as well, after the reply's `previous` token."""
        return self._redirects.of(self._mask(state), self._cache.intents.at(state.threads, self.run_after(previous)))

    def allows(self, state: GrammarState, token: int) -> bool:
        return token in state.onward or bool(self._words(state)[token >> 5] >> (token & 31) & 1)

    def resolve_redirect(
        self, state: GrammarState, intent: Intent, token: int, ending: int, bias: Mapping[int, float]
    ) -> int:
        """Return the allowed token that a sample stands for. `ending` is the likeliest that ends the value."""
        if self.allows(state, token):
            return token
        candidates = self._redirects.candidates(token, intent)
        best = next((one for one in candidates if self.allows(state, one) and bias.get(one, 0) >= 0), None)
        if best is None or self._texts[ending].startswith(self._texts[best]) or self._reopens(state, intent, best):
            return ending
        return best

    def _reopens(self, state: GrammarState, intent: Intent, token: int) -> bool:
        """Tell whether a token leaves a whole value unfinished, as the point of `.\\n` does after `40`."""
        is_whole, goes_on = intent.enders >> STOP & 1, not intent.enders >> self._texts[token][0] & 1
        there = self.after(state, [token]) if is_whole and goes_on else None
        return there is not None and not (there.row.threads or there.row.specials or there.row.complete)

    def count_sample(self, state: GrammarState) -> None:
        """Count a state's banned tokens, for the metrics."""
        self._counts["masked_tokens"] += len(self._texts)
        self._counts["banned_tokens"] += len(self._texts) - self._pool.sizes[self._pool.index(self._mask(state))]

    def closing(self, state: GrammarState, budget: int) -> tuple[int, ...] | None:
        """Find tokens that complete the text within the budget, or return None. May raise `PostponedError`."""
        tokens = state.closing
        if tokens is None:
            self._cache.count_miss()
            tokens = self._states.closing(state, budget, _CLOSING_WORK)
        return tokens if tokens is not None and len(tokens) <= budget else None

    def jump(self, state: GrammarState, previous: int | None) -> Jump:
        """Find the tokens that are forced after the `previous` one, for jump-forward decoding.

        It stops short of ending a string or a number, since only the logits there show whether a bound has cut it.
        """
        if self._encode is None:
            return _NO_JUMP
        if (jump := state.jump) is None:
            text = forced_text(self._states.parser, state.threads, state.row, _JUMP_BYTES, ends_strings=False)
            jump = self._split(state, self._tokenize(text, self._encode)) if text else _NO_JUMP
            self._states.remember(state, jump)
        is_number_over = jump.tokens and self._texts[jump.tokens[0]][0] in b",]}"
        return Jump((), jump.tokens) if is_number_over and self.ends_in_digit(previous) else jump

    def _words(self, state: GrammarState) -> Bits:
        words: Bits = self._pool.words[self._pool.index(self._mask(state))]
        return words

    def _mask(self, state: GrammarState) -> Mask:
        if (mask := state.mask) is None:
            mask = self._states.mask(state)
            self._counts["state_miss"] += 1
            self._cache.count_miss()
        return mask

    def _tokenize(self, text: bytes, encode: Encode) -> list[int]:
        """Spell the whole characters that a text starts with. It gives nothing if the tokenizer alters them."""
        try:
            characters = codecs.utf_8_decode(text)[0]
        except UnicodeDecodeError:  # The last token ended inside a character.
            return []
        return continuation(characters, encode, self._texts)

    def _split(self, state: GrammarState, tokens: list[int]) -> Jump:
        """Stop at the first token in whose place the grammar allows one that reaches past the forced text."""
        pieces = [self._texts[token] for token in tokens]
        text = b"".join(pieces)
        for count, start in enumerate(accumulate(map(len, pieces[:-1]), initial=0)):
            if len(longer := self._cache.masks.trie.tokens_past(text[start:])):
                there = self.after(state, tokens[:count])
                assert there is not None
                if np.count_nonzero(self._words(there)[longer >> 5] >> (longer & 31) & 1):
                    return Jump(tuple(tokens[:count]), tuple(tokens[count:]))
        return Jump(tuple(tokens), ())
