"""OpenAI's `/v1/decisions`. Nothing is generated: each option is scored, as `frontend/scoring/` describes."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from decode_service.api.dialects.decisions_body import Choice, DecisionsBody, Predicate, Score
from decode_service.api.dialects.responses_body import messages_of
from decode_service.engine.messages import EngineRequest, FinishReason
from decode_service.frontend.errors import RequestError
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.bodies import ChatBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.request.unread import ignored_fields, unread
from decode_service.frontend.scoring.option_tree import OptionTree, Spelling
from decode_service.frontend.scoring.probing import Weighing, weigh
from decode_service.frontend.served_model import ServedModel

_TOLERANCE = 1e-3
# Of all of a request's questions together. Each repeats the input, in which a message counts as so many characters.
_MAX_OPTIONS, _MAX_CHARACTERS, _MESSAGE_CHARACTERS = 16_384, 16 << 20, 200


class Decisions:
    """Translates one HTTP request to a prompt for each question. The constructor validates, and blocks."""

    def __init__(self, model: ServedModel, fields: Json) -> None:
        self._model, self._body = model, (body := DecisionsBody.of(fields))
        self._ignored, messages = ignored_fields(unread(body)), messages_of(body.input)
        questions = [one.as_question() for one in body.questions]
        if sum(len(one.options) for one in questions) > _MAX_OPTIONS:
            raise RequestError(f"a request may have at most {_MAX_OPTIONS:,} options in all", "questions")
        if len(questions) * (len(str(messages)) + _MESSAGE_CHARACTERS * len(messages)) > _MAX_CHARACTERS:
            raise RequestError(f"the input, once for each question, is past {_MAX_CHARACTERS:,} characters", "input")
        shared = {"model": body.model, "cache_salt": body.prompt_cache_key, "reasoning_effort": "none"}
        chats = [ChatBody.of(shared | {"messages": one.conversation(messages)}) for one in questions]
        self.requests = [GenerationRequest(chat, chat) for chat in chats]
        self._openings = [one.opening(model.tokenizer) for one in questions]
        spellings = [one.spellings(model.tokenizer, f"questions.{index}") for index, one in enumerate(questions)]
        self._longest = [max(map(len, chain(*own))) for own in spellings]
        self._trees = [OptionTree(own, _TOLERANCE) for own in spellings]

    async def decide(self, prompts: Sequence[EngineRequest], arrived: float) -> Json:
        """Weigh each question's options after its prompt, and build the response."""
        model, tokenizer = self._model, self._model.tokenizer
        prompts = list(map(_begin_reply, prompts, self._openings))
        for index, (request, longest) in enumerate(zip(prompts, self._longest, strict=True)):
            if (length := len(request.prompt) + longest) > tokenizer.max_model_len:
                raise tokenizer.too_long(f"the input, this question and its answer have {length}", f"questions.{index}")
        await weigh(model.engine, weighings := list(map(Weighing, prompts, self._trees)))
        tokens, cached = sum(len(one.prompt) for one in prompts), sum(one.cached_tokens or 0 for one in weighings)
        model.tally.finished["strict", FinishReason.STOP] += len(prompts)
        model.tally.count_request("strict", tokens, cached, time.monotonic() - arrived)
        return {
            "model": model.adapter_in(self._body.model) or model.name,
            "answers": list(map(_answer, self._body.questions, map(OptionTree.probabilities, self._trees))),
            "usage": {
                "input_tokens": tokens,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": 0,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": tokens,
            },
            "guiderail": {"ignored_fields": self._ignored},
        }


def _begin_reply(request: EngineRequest, opening: Spelling) -> EngineRequest:
    """Add a reply's opening to its prompt. First end any thought that the template opened, though asked not to."""
    ending = request.reasoning.ending if request.reasoning and request.reasoning.start is None else ()
    return replace(request, prompt=[*request.prompt, *ending, *opening])


def _answer(question: Predicate | Choice | Score, probabilities: list[float]) -> Json:
    answer, values = {"type": question.type, "name": question.name}, [option.value for option in question.options]
    if isinstance(question, Predicate):
        return answer | {"probability": probabilities[0]}
    listed = [{"value": value, "probability": share} for value, share in zip(values, probabilities, strict=True)]
    confidence = max(probabilities)
    if isinstance(question, Choice):
        chosen = values[probabilities.index(confidence)]
        return answer | {"choice": chosen, "confidence": confidence, "probabilities": listed}
    levels = [one | {"label": one["value"], "value": level} for level, one in enumerate(listed)]
    score = sum(level * share for level, share in enumerate(probabilities))
    return answer | {"score": score, "confidence": confidence, "probabilities": levels}
