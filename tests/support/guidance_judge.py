"""llguidance as a judge of texts, over a token for each byte and two special ones."""

import llguidance

from guiderail_shared import Vocabulary

END = 256
NAMED = {"<|end|>": END, "<think>": 257, "</think>": 258}
VOCABULARY = Vocabulary([*(bytes([byte]) for byte in range(END)), *[b""] * len(NAMED)], [END], NAMED)


class _Bytes:
    eos_token_id, bos_token_id = END, None
    tokens = (*VOCABULARY.tokens[:END], *(name.encode() for name in NAMED))
    special_token_ids = tuple(NAMED.values())

    def __call__(self, text):
        return list(text)


_TOKENIZER = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))


class Judge:
    """Judges texts by llguidance. `error` is why it refuses the grammar, if it does."""

    def __init__(self, source):
        # Where a terminal can never end, llguidance would force its bytes for ever.
        grammar = llguidance.LLMatcher.grammar_from_lark(source + '\n%llguidance {"no_forcing": true}')
        self._start = llguidance.LLMatcher(_TOKENIZER, grammar, log_level=0)
        self.error = self._start.get_error()

    def accepts(self, tokens):
        matcher = self._start.deep_copy()
        return all(token in _allowed(matcher) and matcher.consume_token(token) for token in (*tokens, END))

    def language(self, alphabet, longest):
        """All of its texts over these tokens, up to a length."""
        found, pending = set(), [((), self._start.deep_copy())]
        for tokens, matcher in pending:
            allowed = _allowed(matcher)
            found |= {tokens} if END in allowed else set()
            for token in alphabet if len(tokens) < longest else ():
                if token in allowed and (onward := matcher.deep_copy()).consume_token(token):
                    pending.append(((*tokens, token), onward))
        return found

    def walk(self, choose, limit):
        """The tokens of a walk through its masks, or None if that ran too long or into a dead end."""
        matcher, tokens = self._start.deep_copy(), []
        while len(tokens) < limit and (allowed := _allowed(matcher)):
            token = choose([token for token in range(len(VOCABULARY)) if token in allowed], len(tokens))
            if not matcher.consume_token(token):
                break
            if token == END:
                return tokens
            tokens.append(token)
        return None


class _Mask(int):
    def __contains__(self, token):
        return bool(self >> token & 1)


def _allowed(matcher):
    bits = int.from_bytes(matcher.compute_bitmask(), "little")
    return _Mask(0 if matcher.is_error() else bits)
