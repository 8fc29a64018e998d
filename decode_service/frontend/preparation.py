"""Turns each `GenerationRequest` into one `EngineRequest` for each of its choices.

Whatever could make a request a 4xx is raised by the time this is done, before any stream begins.
"""

import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from decode_service.engine.messages import EngineRequest, Owner, ReasoningParams, SamplingParams
from decode_service.frontend.adapters import Adapter
from decode_service.frontend.constraints.output_constraints import OutputConstraints
from decode_service.frontend.errors import RequestError
from decode_service.frontend.lanes import Lane
from decode_service.frontend.output.choice import ChoiceBuilder
from decode_service.frontend.prompts.chat_template import schema_instruction
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.bodies import Body, ChatBody
from decode_service.frontend.scoring.confidence import ALTERNATIVES
from decode_service.frontend.served_model import ServedModel
from decode_service.grammars.store import ResolvedGrammar

_MAX_PROMPT_TOKENS = 1 << 21  # In all of an API request's prompts together.


class GenerationRequest(NamedTuple):
    """One prompt and its `body.n` choices: what every dialect translates to."""

    body: Body
    prompt: ChatBody | str | list[int]
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # Only for an unconstrained reply, since it would cut a document short.
    top_logprobs: int | None = None
    scored_after: int | None = None  # Prompt tokens after the one at this index get log-probabilities too.
    ignored: Sequence[str] = ()  # The request's fields that have no effect.


async def prepare(
    model: ServedModel,
    requests: Sequence[GenerationRequest],
    caller: str,
    cache_salt: str,
    adapter: Adapter,
    lane: Lane,
) -> list[ChoiceBuilder]:
    """Compile and tokenize an API request's prompts, and return a builder for each choice.

    It takes one prompt at a time, so that other requests get their turns in between.
    """
    owner, choices, tokens = Owner(caller, next(model.engine.ids)), list[ChoiceBuilder](), 0
    for _, run in groupby(requests, lambda request: id(request.body)):
        group = list(run)  # They share a body, and so its constraints.
        constraints = await model.compile_constraints(group[0].body, lane)
        own_lane = lane.with_more(constraints.shown_size)
        salt = f"{cache_salt} {adapter.digest} {group[0].body.cache_salt}"
        for request in group:
            text = await own_lane.run(_prompt_text, model.tokenizer, request, constraints)
            text_lane = lane.with_more(max(len(text) - lane.size, 0))  # A template may add much text of its own.
            text, prompt = await text_lane.run(_tokenize_prompt, model.tokenizer, request, text, salt)
            builders = _build_choices(model, request, constraints, text, prompt, salt, adapter, owner, len(choices))
            choices += await lane.run(list, builders)
            if (tokens := tokens + len(choices[-1].engine_request.prompt)) > _MAX_PROMPT_TOKENS:
                raise RequestError(f"the prompts are past the limit of {_MAX_PROMPT_TOKENS:,} tokens in all", "prompt")
    return choices


def _build_choices(
    model: ServedModel,
    request: GenerationRequest,
    constraints: OutputConstraints,
    text: str,
    prompt: list[int],
    salt: str,
    adapter: Adapter,
    owner: Owner,
    first_index: int,
) -> Iterator[ChoiceBuilder]:
    """Yield a builder, with its engine request, for each choice of one prompt. Blocks."""
    body, tokenizer, grammar = request.body, model.tokenizer, constraints.grammar
    if body.field_confidence and not grammar:
        raise RequestError("field_confidence needs a constraint or tools", "field_confidence")
    sampling = _sampling_params(model, request, constraints, len(prompt))
    reasoning = None
    if isinstance(body, ChatBody) and tokenizer.template.reasoning:
        reasoning = tokenizer.template.reasoning.params(text, body, constraints, sampling.max_tokens)
    if closes := grammar is not None and body.on_budget != "cut":
        assert grammar
        _check_budget(grammar, 0 if request.max_tokens == 0 else sampling.max_tokens, reasoning)
    if request.scored_after is not None and request.scored_after >= len(prompt):
        raise RequestError(f"logprob_start_len is past the prompt's {len(prompt)} tokens", "logprob_start_len")
    for choice in range(body.n):
        engine_request = EngineRequest(
            id=next(model.engine.ids),
            prompt=prompt,
            sampling=sampling,
            snapshot=grammar.snapshot if grammar else None,
            choice=choice,
            cache_salt=salt,
            group=owner.group,
            mode=constraints.mode,
            closes=closes,
            has_prose=grammar is None or body.tail is not None,
            reasoning=reasoning,
            scored_from=None if request.scored_after is None else request.scored_after + 1,
            reports_wishes=body.overruled_fields and constraints.has_json,
            caller=owner.caller,
            adapter=adapter.number,
        )
        yield ChoiceBuilder(
            index=first_index + choice,
            engine_request=engine_request,
            body=body,
            constraints=constraints,
            vocabulary=model.vocabulary,
            ignored=request.ignored,
            is_prompt_only=request.max_tokens == 0,
        )


def _prompt_text(tokenizer: PromptTokenizer, request: GenerationRequest, constraints: OutputConstraints) -> str:
    """Render a prompt. One that is token ids has no text. Blocks."""
    prompt, shows_schema = request.prompt, request.body.schema_in_prompt
    if isinstance(prompt, str):
        return f"{schema_instruction(constraints)}\n\n{prompt}" if shows_schema else prompt
    if isinstance(prompt, ChatBody):
        return tokenizer.template.render(prompt, constraints)
    if shows_schema:
        raise RequestError("schema_in_prompt needs a prompt that is text", "schema_in_prompt")
    return ""


def _tokenize_prompt(
    tokenizer: PromptTokenizer, request: GenerationRequest, text: str, salt: str
) -> tuple[str, list[int]]:
    """Tokenize and truncate a prompt. Return what is left of its text, and its token ids. Blocks."""
    prompt, must_fit = request.prompt, request.body.truncate_prompt_tokens is None
    param = "messages" if isinstance(prompt, ChatBody) else "prompt"
    if not isinstance(prompt, list):
        prompt = tokenizer.encode(text, param, add_special_tokens=isinstance(prompt, str), must_fit=must_fit, salt=salt)
    if len(kept := truncated(prompt, request, tokenizer.max_model_len)) < len(prompt):
        text, prompt = tokenizer.decode(kept, param), kept
    tokenizer.check_prompt(prompt, param)
    return text, prompt


def truncated(tokens: list[int], request: GenerationRequest, max_model_len: int) -> list[int]:
    """Apply `truncate_prompt_tokens` to a prompt. With -1, it keeps as much as fits beside the reply."""
    if (limit := request.body.truncate_prompt_tokens) is None:
        return tokens
    if not limit:
        raise RequestError("truncate_prompt_tokens must be positive, or -1", "truncate_prompt_tokens")
    limit = limit if limit > 0 else max(max_model_len - (request.max_tokens or 1), 1)
    return tokens[-limit:] if request.body.truncation_side == "left" else tokens[:limit]


def _check_budget(grammar: ResolvedGrammar, budget: int, reasoning: ReasoningParams | None) -> None:
    """Refuse a request whose `budget` of tokens cannot hold the grammar's shortest known reply."""
    shortest = grammar.preface.shortest
    needed = len(shortest or ()) + (len(reasoning.ending) if reasoning and reasoning.start is None else 0)
    if shortest is None or needed > budget:
        found = "none was found" if shortest is None else f"the shortest that was found takes {needed}"
        message = f"no valid reply fits in {budget} tokens: {found}. Raise max_tokens, or set on_budget to 'cut'"
        raise RequestError(message, "max_tokens", code="budget_too_small")


def _sampling_params(
    model: ServedModel, request: GenerationRequest, constraints: OutputConstraints, prompt_tokens: int
) -> SamplingParams:
    """Build the engine's sampling parameters from the request and the model's defaults."""
    body, tokenizer = request.body.with_defaults(model.sampling_defaults), model.tokenizer
    remaining = tokenizer.max_model_len - prompt_tokens
    if request.max_tokens is None:
        default = None if constraints.grammar else request.default_max_tokens
        max_tokens = min(default or remaining, body.max_tokens or remaining, remaining)
    elif (max_tokens := request.max_tokens) > remaining:
        amount = f"the prompt has {prompt_tokens} and max_tokens asks for {max_tokens} more"
        raise tokenizer.too_long(amount, "max_tokens")
    tokenizer.check_ids(body.logit_bias, "logit_bias")
    tokenizer.check_ids(body.stop_token_ids, "stop_token_ids")
    stop_tokens = model.vocabulary.stop_tokens
    if not constraints.grammar or body.tail:  # Only its grammar ends a structure.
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
        top_logprobs=max(request.top_logprobs or 0, ALTERNATIVES) if body.field_confidence else request.top_logprobs,
    )
