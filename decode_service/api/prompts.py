"""Turns texts into token ids that the model can take, and back. The methods block."""

from collections.abc import Iterable
from typing import Any

from decode_service.api.errors import ApiError
from decode_service.api.template import Template
from shared.vocabulary import Vocabulary


class Prompts:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, context: int) -> None:
        self.context = context
        self.template = Template(tokenizer, vocabulary)
        self._first = tokenizer.bos_token
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._tokens = len(vocabulary)
        self._longest_token = max(map(len, (*vocabulary.tokens, *vocabulary.named)))

    def encode(self, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
        """A text that starts with the beginning-of-text token does not get a second."""
        if len(text) > self.context * self._longest_token:
            raise self.too_long(f"the prompt has {len(text)} characters", param)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ApiError(f"{param} holds a lone surrogate, which is not text", param) from None
        adds = add_special_tokens and not (self._first and text.startswith(self._first))
        # Unlike `encode`, the batch call lets other threads run.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=adds)[0].ids
        return tokens

    def decode(self, tokens: list[int], param: str, *, skip_special_tokens: bool = False) -> str:
        self.check_ids(tokens, param)
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def check(self, tokens: list[int], param: str) -> None:
        if not tokens:
            raise ApiError("the prompt is empty", param)
        if len(tokens) >= self.context:
            raise self.too_long(f"the prompt alone has {len(tokens)}", param)
        self.check_ids(tokens, param)

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self._tokens:
                raise ApiError(f"{param}: the model has no token {token}; its ids are below {self._tokens}", param)

    def too_long(self, amount: str, param: str) -> ApiError:
        message = f"the model's context length is {self.context} tokens, but {amount}"
        return ApiError(message, param, code="context_length_exceeded")
