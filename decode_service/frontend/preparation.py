"""From what a route asks for to the engine's requests. Whatever could make it a 4xx shows here, before any stream."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from decode_service.engine.messages import EngineRequest, Owner, ReasoningParams, SamplingParams
from decode_service.frontend.constraints.output_constraints import OutputConstraints
from decode_service.frontend.errors import RequestError
from decode_service.frontend.lanes import ThreadLane
from decode_service.frontend.output.choice import ChoiceBuilder
from decode_service.frontend.prompts.chat_template import schema_instruction
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.bodies import Body, ChatBody
from decode_service.frontend.served_model import ServedModel
from decode_service.grammars.store import ResolvedGrammar

_MAX_PROMPT_TOKENS = 1 << 21  # Of all of a request's prompts.


class GenerationRequest(NamedTuple):
    """One prompt and its `body.n` choices: what every dialect translates to."""

    body: Body
    prompt: ChatBody | str | list[int]
    max_tokens: int | None = None
    plain_tokens: int | None = None  # The default for a reply with no constraint. It would cut a document short.
    top_logprobs: int | None = None
    scored_after: int | None = None  # Prompt tokens after the one at this index get log-probabilities too.
    ignored: Sequence[str] = ()  # The request's fields that have no effect.


async def prepare(
    backend: ServedModel, asks: Sequence[GenerationRequest], caller: str, salt: str, lane: ThreadLane
) -> list[ChoiceBuilder]:
    """Compile and tokenize, a prompt at a time, so that other requests get their turns in between."""
    owner, choices, tokens = Owner(caller, next(backend.engine.ids)), list[ChoiceBuilder](), 0
    for _, run in groupby(asks, lambda ask: id(ask.body)):
        alike = list(run)
        guide = await backend.guide(alike[0].body)
        for ask in alike:
            choices += await lane.run(list, _choices(backend, ask, guide, salt, owner, len(choices)))
            if (tokens := tokens + len(choices[-1].request.prompt)) > _MAX_PROMPT_TOKENS:
                raise RequestError(f"the prompts are past the limit of {_MAX_PROMPT_TOKENS:,} tokens in all", "prompt")
    return choices


def _choices(
    backend: ServedModel, ask: GenerationRequest, guide: OutputConstraints, salt: str, owner: Owner, first: int
) -> Iterator[ChoiceBuilder]:
    body, prompts, grammar = ask.body, backend.prompts, guide.whole
    text, prompt = _prompt(prompts, ask, guide)
    sampling = _sampling(backend, ask, guide, len(prompt))
    reasoning = prompts.template.reasoning(body, text, sampling.max_tokens) if isinstance(body, ChatBody) else None
    if reasoning and guide.requires(reasoning.ending[0]):  # The grammar shapes the thought itself.
        reasoning = None
    if closes := grammar is not None and body.on_budget != "cut":
        assert grammar
        _check_budget(grammar, 0 if ask.max_tokens == 0 else sampling.max_tokens, reasoning)
    if ask.scored_after is not None and ask.scored_after >= len(prompt):
        raise RequestError(f"logprob_start_len is past the prompt's {len(prompt)} tokens", "logprob_start_len")
    for choice in range(body.n):
        request = EngineRequest(
            next(backend.engine.ids),
            prompt,
            sampling,
            grammar.snapshot if grammar else None,
            choice,
            f"{salt} {body.cache_salt}",
            owner.group,
            guide.mode,
            closes,
            has_prose=grammar is None or body.tail is not None,
            reasoning=reasoning,
            scored_from=None if ask.scored_after is None else ask.scored_after + 1,
            reports_wishes=body.overruled_fields and guide.holds_json,
            caller=owner.caller,
        )
        yield ChoiceBuilder(
            first + choice, request, body, guide, backend.vocabulary, ask.ignored, is_mute=ask.max_tokens == 0
        )


def _prompt(prompts: PromptTokenizer, ask: GenerationRequest, guide: OutputConstraints) -> tuple[str, list[int]]:
    prompt, text, param, must_fit = ask.prompt, "", "prompt", ask.body.truncate_prompt_tokens is None
    if isinstance(prompt, ChatBody):
        text, param = prompts.template.render(prompt, guide), "messages"
        prompt = prompts.encode(text, param, add_special_tokens=False, must_fit=must_fit)
    elif isinstance(prompt, str):
        text = f"{schema_instruction(guide)}\n\n{prompt}" if ask.body.schema_in_prompt else prompt
        prompt = prompts.encode(text, param, add_special_tokens=True, must_fit=must_fit)
    elif ask.body.schema_in_prompt:
        raise RequestError("schema_in_prompt needs a prompt that is text", "schema_in_prompt")
    if len(kept := truncated(prompt, ask, prompts.context)) < len(prompt):
        text, prompt = prompts.decode(kept, param), kept
    prompts.check(prompt, param)
    return text, prompt


def truncated(tokens: list[int], ask: GenerationRequest, context: int) -> list[int]:
    """What `truncate_prompt_tokens` leaves of a prompt. With -1, that is as much as fits beside the reply."""
    if (most := ask.body.truncate_prompt_tokens) is None:
        return tokens
    if not most:
        raise RequestError("truncate_prompt_tokens must be positive, or -1", "truncate_prompt_tokens")
    most = most if most > 0 else max(context - (ask.max_tokens or 1), 1)
    return tokens[-most:] if ask.body.truncation_side == "left" else tokens[:most]


def _check_budget(grammar: ResolvedGrammar, budget: int, reasoning: ReasoningParams | None) -> None:
    shortest = grammar.preface.shortest
    least = len(shortest or ()) + (len(reasoning.ending) if reasoning and reasoning.start is None else 0)
    if shortest is None or least > budget:
        found = "none was found" if shortest is None else f"the shortest that was found takes {least}"
        message = f"no valid reply fits in {budget} tokens: {found}. Raise max_tokens, or set on_budget to 'cut'"
        raise RequestError(message, "max_tokens", code="budget_too_small")


def _sampling(
    backend: ServedModel, ask: GenerationRequest, guide: OutputConstraints, prompt_tokens: int
) -> SamplingParams:
    body, prompts = ask.body.with_defaults(backend.sampling_defaults), backend.prompts
    room = prompts.context - prompt_tokens
    if ask.max_tokens is None:
        max_tokens = min((None if guide.whole else ask.plain_tokens) or room, body.max_tokens or room, room)
    elif (max_tokens := ask.max_tokens) > room:
        amount = f"the prompt has {prompt_tokens} and max_tokens asks for {max_tokens} more"
        raise prompts.too_long(amount, "max_tokens")
    prompts.check_ids(body.logit_bias, "logit_bias")
    prompts.check_ids(body.stop_token_ids, "stop_token_ids")
    stop_tokens = backend.vocabulary.stop_tokens
    if not guide.whole or body.tail:  # Only its grammar ends a structure.
        stop_tokens = frozenset(body.stop_token_ids).union(() if body.ignore_eos else stop_tokens)
    return SamplingParams(
        max_tokens=max(max_tokens, 1),  # The engine computes a prompt only for the sake of a token.
        min_tokens=body.min_tokens,
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        seed=secrets.randbits(64) if body.seed is None else body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=body.logit_bias,
        stop_tokens=stop_tokens,
        top_logprobs=ask.top_logprobs,
    )
