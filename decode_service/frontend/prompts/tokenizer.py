"""Turns texts into token ids that the model can take, and back. The methods block."""

from collections.abc import Collection
from itertools import accumulate
from typing import Any

from decode_service.engine.structured.grammar import continuation
from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.chat_template import NO_OPTIONS, ChatTemplate, TemplateOptions
from decode_service.frontend.prompts.segment_cache import SegmentCache, encode
from guiderail_shared.tokens.vocabulary import Vocabulary

_MAX_CHARACTERS_PER_TOKEN = 16  # Prose has four or five.
_MIN_CHARACTER_LIMIT = 1 << 20  # So many characters are looked at, however short the context.
_COUNTED_TOKENS = 1 << 18
_WINDOW = 1 << 15  # Characters.
_SEAM = 64  # The most tokens that cutting a text in two is taken to add.


class PromptTokenizer:
    """The model's tokenizer and chat template, with checks on length and ids. `param` names the field at fault."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        max_model_len: int,
        options: TemplateOptions = NO_OPTIONS,
    ) -> None:
        self.max_model_len = max_model_len
        self.template = ChatTemplate(tokenizer, vocabulary, options)
        self._bos_token = tokenizer.bos_token
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._segments = SegmentCache(self._backend)
        self._texts, self._vocabulary_size = vocabulary.tokens, len(vocabulary)
        # What may come before a reply's first word. SentencePiece puts a space there, and many templates leave it so.
        adds_space = any(self._texts[token].startswith(b" ") for token in encode(self._backend, "a", False))
        self.spaces = ("", " ") if adds_space else ("",)

    def encode(
        self, text: str, param: str, *, add_special_tokens: bool, must_fit: bool = True, salt: str | None = None
    ) -> list[int]:
        """Tokenize a text. One that starts with the beginning-of-text token does not get a second.

        The tokenizer takes nearly 200 bytes for each character, so a text that is far too long is refused first. Unless
        it `must_fit`, it may be well beyond the context: it is only to be counted, or cut. With a `salt`, it shares
        the work with earlier texts that had the same.
        """
        limit = self.max_model_len if must_fit else max(2 * self.max_model_len, _COUNTED_TOKENS)
        if len(text) > max(_MAX_CHARACTERS_PER_TOKEN * limit, _MIN_CHARACTER_LIMIT):
            raise self.too_long(f"the prompt has {len(text)} characters", param)
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise RequestError(f"{param} holds a lone surrogate, which is not text", param) from None
        if size > max(limit, 8 * _WINDOW) and self._surely_exceeds(text, limit):
            raise self.too_long(f"the prompt has more than {limit}", param)
        add_special_tokens &= not (self._bos_token and text.startswith(self._bos_token))
        if salt is None:
            return encode(self._backend, text, add_special_tokens)
        return self._segments.encode(text, add_special_tokens, salt)

    def spell(self, text: str) -> tuple[int, ...] | None:
        """Tokenize a text from the middle of a reply, as plain text. Return None if no tokens have its bytes."""
        if tokens := continuation(text, lambda whole: encode(self._backend, whole, False), self._texts):
            return tuple(tokens)
        if len(text) < 2:
            return None if text else ()
        # In halves, a special token's name is only text, and the tokenizer has nothing to normalize.
        first, second = self.spell(text[: len(text) // 2]), self.spell(text[len(text) // 2 :])
        return first + second if first and second else None

    def decode(self, tokens: list[int], param: str, *, skip_special_tokens: bool = False) -> str:
        self.check_ids(tokens, param)
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def piece(self, token: int) -> str:
        """Return a token as the tokenizer's vocabulary spells it."""
        return self._backend.id_to_token(token) or ""

    def check_prompt(self, tokens: list[int], param: str) -> None:
        """Refuse a prompt that is empty, leaves no room for a reply, or has an unknown id."""
        if not tokens:
            raise RequestError("the prompt is empty", param)
        if len(tokens) >= self.max_model_len:
            raise self.too_long(f"the prompt alone has {len(tokens)}", param)
        self.check_ids(tokens, param)

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocabulary_size:
                raise RequestError(
                    f"{param}: the model has no token {token}; its ids are below {self._vocabulary_size}", param
                )

    def too_long(self, amount: str, param: str) -> RequestError:
        """Make the error for a request that does not fit in the context."""
        message = f"the model's context length is {self.max_model_len} tokens, but {amount}"
        return RequestError(message, param, code="context_length_exceeded")

    def _surely_exceeds(self, text: str, limit: int) -> bool:
        """Tell whether a text surely has more than `limit` tokens. It is counted in windows, until that is plain."""
        windows = (text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW))
        counts = (len(encode(self._backend, window, False)) - _SEAM for window in windows)
        return any(count > limit for count in accumulate(counts))
