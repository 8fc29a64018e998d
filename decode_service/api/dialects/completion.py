"""OpenAI's `/v1/completions`."""

from collections import Counter

from decode_service.api.dialects.choices import ChoicesDialect
from decode_service.engine.messages import OutputToken
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.bodies import CompletionBody, as_batch
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.served_model import ServedModel

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default for this route.


class Completion(ChoicesDialect):
    def __init__(self, model: ServedModel, fields: Json) -> None:
        self._body = body = CompletionBody.of(fields)
        super().__init__(model, body, "cmpl", "text_completion")
        scored_after = 0 if body.echo and body.logprobs is not None else None
        requests = (
            GenerationRequest(
                body,
                prompt,
                max_tokens=body.max_tokens,
                default_max_tokens=_DEFAULT_MAX_TOKENS,
                top_logprobs=body.logprobs,
                scored_after=scored_after,
                ignored=self._ignored,
            )
            for prompt in as_batch(body.prompt)
        )
        self.requests = [self._with_prompt_logprobs(request) for request in requests]
        self._text_offsets = Counter[int]()
        self._started: set[int] = set()

    def _choice_fields(self, generation: Generation, delta: ChoiceDelta) -> Json:
        body, is_first = self._body, delta.index not in self._started
        self._started.add(delta.index)
        text, tokens = delta.text, delta.scored_prompt + delta.tokens if body.echo else delta.tokens
        if body.echo and is_first:
            echo, ids = (
                self.requests[delta.index // body.n].prompt,
                generation.choices[delta.index].engine_request.prompt,
            )
            if not isinstance(echo, str) or body.truncate_prompt_tokens:
                echo = self._model.tokenizer.decode(ids, "", skip_special_tokens=True)
            text, tokens = echo + text, [OutputToken(ids[0]), *tokens]
        logprobs = None if body.logprobs is None else self._logprobs(delta.index, tokens)
        return {"text": text, "logprobs": logprobs, **(self._prompt_fields(generation, delta) if is_first else {})}

    def _logprobs(self, index: int, tokens: list[OutputToken]) -> Json:
        """Format the log-probabilities of a choice's next tokens. A prompt's first token has none."""
        token_text, count = self._model.token_text, self._body.logprobs
        texts, offsets = [token_text(token.id) for token in tokens], []
        for text in texts:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += len(text)
        logprobs = [token.logprob for token in tokens]
        tops = [
            None if one.logprob is None else {token_text(top): p for top, p in one.alternatives[:count]}
            for one in tokens
        ]
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}
