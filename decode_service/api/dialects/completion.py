"""OpenAI's `/v1/completions`."""

from collections import Counter

from decode_service.api.dialects.choices import Choices
from decode_service.engine.messages import OutputToken
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.bodies import CompletionBody, as_batch
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.served_model import ServedModel

_PLAIN_TOKENS = 16  # OpenAI's default for this route.


class Completion(Choices):
    def __init__(self, backend: ServedModel, fields: Json) -> None:
        self._body = body = CompletionBody.of(fields)
        super().__init__(backend, body, "cmpl", "text_completion")
        scored_after = 0 if body.echo and body.logprobs is not None else None
        options = body.max_tokens, _PLAIN_TOKENS, body.logprobs, scored_after, self._ignored
        self.asks = [
            self._scoring_prompt(GenerationRequest(body, prompt, *options)) for prompt in as_batch(body.prompt)
        ]
        self._offsets = Counter[int]()
        self._begun: set[int] = set()

    def _fields(self, generation: Generation, delta: ChoiceDelta) -> Json:
        body, is_first = self._body, delta.index not in self._begun
        self._begun.add(delta.index)
        text, tokens = delta.text, delta.scored + delta.tokens if body.echo else delta.tokens
        if body.echo and is_first:
            echo, ids = self.asks[delta.index // body.n].prompt, generation.choices[delta.index].request.prompt
            if not isinstance(echo, str) or body.truncate_prompt_tokens:
                echo = self._backend.prompts.decode(ids, "", skip_special_tokens=True)
            text, tokens = echo + text, [OutputToken(ids[0]), *tokens]
        logprobs = None if body.logprobs is None else self._logprobs(delta.index, tokens)
        return {"text": text, "logprobs": logprobs, **(self._about_prompt(generation, delta) if is_first else {})}

    def _logprobs(self, index: int, tokens: list[OutputToken]) -> Json:
        """A prompt's first token has none."""
        shown, count = self._backend.shown, self._body.logprobs
        texts, offsets = [shown(token.id) for token in tokens], []
        for text in texts:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        logprobs = [token.logprob for token in tokens]
        tops = [
            None if one.logprob is None else {shown(top): p for top, p in one.alternatives[:count]} for one in tokens
        ]
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}
