"""Turns messages and texts into token ids that the model can take. The methods block."""

from collections.abc import Iterable
from typing import Any

from jinja2 import TemplateError

from decode_service.api.bodies import ChatBody
from decode_service.api.errors import ApiError
from shared.vocabulary import Vocabulary


class Prompts:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, context: int) -> None:
        self.context = context
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._tokens = len(vocabulary)
        self._longest_token = max(map(len, (*vocabulary.tokens, *vocabulary.named)))

    def of_chat(self, body: ChatBody) -> list[int]:
        if not self._tokenizer.chat_template:
            raise ApiError("this model has no chat template; use /v1/completions", "messages")
        # The other arguments of `apply_chat_template` could swap the template for the caller's own.
        if reserved := body.chat_template_kwargs.keys() & {"chat_template", "tokenize", "return_assistant_tokens_mask"}:
            raise ApiError(f"chat_template_kwargs cannot set '{min(reserved)}'", "chat_template_kwargs")
        try:
            text = self._tokenizer.apply_chat_template(
                [message.for_template() for message in body.messages],
                tokenize=False,
                add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
                **body.chat_template_kwargs,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ApiError(f"the model's chat template rejects these messages: {error}", "messages") from None
        return self._checked(self._encode(text, "messages", add_special_tokens=False), "messages")

    def of_completion(self, prompt: str | list[int]) -> list[int]:
        tokens = self._encode(prompt, "prompt", add_special_tokens=True) if isinstance(prompt, str) else prompt
        return self._checked(tokens, "prompt")

    def text_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else str(self._backend.decode(prompt))

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self._tokens:
                raise ApiError(f"{param}: the model has no token {token}; its ids are below {self._tokens}", param)

    def too_long(self, amount: str, param: str) -> ApiError:
        message = f"the model's context length is {self.context} tokens, but {amount}"
        return ApiError(message, param, code="context_length_exceeded")

    def _encode(self, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > self.context * self._longest_token:
            raise self.too_long(f"the prompt has {len(text)} characters", param)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ApiError(f"{param} holds a lone surrogate, which is not text", param) from None
        # Unlike `encode`, the batch call lets other threads run.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    def _checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError("the prompt is empty", param)
        if len(tokens) >= self.context:
            raise self.too_long(f"the prompt alone has {len(tokens)}", param)
        self.check_ids(tokens, param)
        return tokens
