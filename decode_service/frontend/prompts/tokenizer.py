"""Turns texts into token ids that the model can take, and back. The methods block."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.chat_template import ChatTemplate
from guiderail_shared.tokens.vocabulary import Vocabulary

_CHARACTERS_A_TOKEN = 16  # Prose has four or five.
_ANY_TEXT = 1 << 20  # So many characters are looked at, however short the context.
_COUNTED_TOKENS = 1 << 18
_WINDOW = 1 << 15  # Characters.
_SEAM = 64  # The most tokens that cutting a text in two is taken to add.


class PromptTokenizer:
    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, context: int, template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.context = context
        self.template = ChatTemplate(tokenizer, vocabulary, template_kwargs)
        self._first = tokenizer.bos_token
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._tokens = len(vocabulary)

    def encode(self, text: str, param: str, *, add_special_tokens: bool, must_fit: bool = True) -> list[int]:
        """Tokenize a text. One that starts with the beginning-of-text token does not get a second.

        The tokenizer takes nearly 200 bytes for each character, so a text that is far too long is refused first. Unless
        it `must_fit`, it may be well beyond the context: it is only to be counted, or cut.
        """
        most = self.context if must_fit else max(2 * self.context, _COUNTED_TOKENS)
        if len(text) > max(_CHARACTERS_A_TOKEN * most, _ANY_TEXT):
            raise self.too_long(f"the prompt has {len(text)} characters", param)
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise RequestError(f"{param} holds a lone surrogate, which is not text", param) from None
        if size > max(most, 8 * _WINDOW) and self._has_more(text, most):
            raise self.too_long(f"the prompt has more than {most}", param)
        return self._encode(text, add_special_tokens and not (self._first and text.startswith(self._first)))

    def decode(self, tokens: list[int], param: str, *, skip_special_tokens: bool = False) -> str:
        self.check_ids(tokens, param)
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def check(self, tokens: list[int], param: str) -> None:
        if not tokens:
            raise RequestError("the prompt is empty", param)
        if len(tokens) >= self.context:
            raise self.too_long(f"the prompt alone has {len(tokens)}", param)
        self.check_ids(tokens, param)

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self._tokens:
                raise RequestError(f"{param}: the model has no token {token}; its ids are below {self._tokens}", param)

    def too_long(self, amount: str, param: str) -> RequestError:
        message = f"the model's context length is {self.context} tokens, but {amount}"
        return RequestError(message, param, code="context_length_exceeded")

    def _has_more(self, text: str, most: int) -> bool:
        """Whether a text surely has more than `most` tokens. It is counted in windows, only until that is plain."""
        windows = (text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW))
        return any(count > most for count in accumulate(len(self._encode(one, False)) - _SEAM for one in windows))

    def _encode(self, text: str, adds_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=adds_special_tokens)[0].ids
        return tokens
