"""Thoughts before an answer, and scores for a prompt, in an engine with a stubborn model."""

from dataclasses import replace

import pytest

from decode_service.engine.messages import EngineRequest, FinishReason, ReasoningParams, ReplyPart, SamplingParams
from tests.support.engines import Always, Checksum, Flat, as_bytes, compiled, constrained, engine_of, finish, tokens_of
from tests.support.schemas import is_valid

START, END = b"()"
SCHEMA = {"type": "object", "properties": {"why": {"type": "string"}, "n": {"const": 1}}, "required": ["why", "n"]}
OPTIONS = [{}, {"encode": as_bytes, "free_rows": 50, "overlap": Always()}]


def parts(request, **options):
    events = finish(engine_of(Flat(), **options), request)[0]
    texts = {part: bytes(t.id % 256 for t in tokens_of(events) if t.part == part) for part in ReplyPart}
    return texts, len(tokens_of(events)), events[-1].finish


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("top_logprobs", [None, 0])
@pytest.mark.parametrize("start", [None, START])
def test_a_model_that_never_stops_thinking_still_answers_validly(start, top_logprobs, options):
    grammar, bias = compiled(SCHEMA, "json_schema"), {START: 100}
    for max_tokens in range(len('{"why": "", "n": 1}') + 2 * (start is None), 45):
        request = constrained(0, grammar, max_tokens, logit_bias=bias, top_logprobs=top_logprobs)
        texts, count, _ = parts(replace(request, reasoning=ReasoningParams(start, (END, 10), 12)), **options)
        assert is_valid(SCHEMA, (texts[ReplyPart.STRUCTURE] + texts[ReplyPart.CLOSING]).decode())
        spare = max_tokens - 21 - (start is not None)
        assert (count, len(texts[ReplyPart.REASONING])) == (max_tokens, min(max(spare, 0), 12))
        assert texts[ReplyPart.MARK] == (b")\n" if start is None else b"()\n" if spare >= 0 else b"")


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("wanted", [END, 256])
def test_the_end_mark_or_an_end_token_ends_the_thought_but_not_the_reply(wanted, options):
    request = constrained(0, compiled({"const": [1]}, "json_schema"), 30, logit_bias={wanted: 100})
    texts, _, reason = parts(replace(request, reasoning=ReasoningParams(None, (END, 10), 12)), **options)
    assert (texts[ReplyPart.REASONING], texts[ReplyPart.MARK], texts[ReplyPart.STRUCTURE], reason) == (
        b"",
        b")\n",
        b"[1]",
        FinishReason.STOP,
    )


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("grammar", [None, "[ab]{5}"])
def test_a_model_that_does_not_begin_to_think_answers_as_usual(grammar, options):
    request = EngineRequest(0, [1], SamplingParams(5, logit_bias={97: 100}), grammar and compiled(grammar))
    thinking = replace(request, reasoning=ReasoningParams(START, (END,), 3))
    assert parts(thinking, **options) == parts(request, **options)


def test_deciding_not_to_think_does_not_bias_the_first_token():
    request = replace(
        constrained(0, compiled("[a-z]"), 9, logit_bias={START: 7}), reasoning=ReasoningParams(START, (END,), 1)
    )
    events = finish(engine_of(Flat()), *(replace(request, id=n, choice=n) for n in range(600))).values()
    firsts = [tokens_of(own)[0].id for own in events]
    assert 0.4 < sum(97 <= token < 110 for token in firsts) / sum(token >= 97 for token in firsts) < 0.6


@pytest.mark.parametrize(("max_tokens", "prose"), [(1, b""), (2, b""), (9, b"aaaaa")])
def test_plain_text_follows_a_thought_within_the_budget(max_tokens, prose):
    request = EngineRequest(
        0, [1], SamplingParams(max_tokens, logit_bias={97: 100}), reasoning=ReasoningParams(None, (END,), 3)
    )
    texts, count, reason = parts(request)
    assert (texts[ReplyPart.PROSE], count, reason) == (prose, max_tokens, FinishReason.LENGTH)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("scored_from", [1, 70, 120])
def test_a_prompts_scores_are_those_that_its_tokens_had_when_they_were_generated(scored_from, options):
    engine = engine_of(Checksum(), **options)
    generated = tokens_of(finish(engine, EngineRequest(0, [1], SamplingParams(121, top_logprobs=2)))[0])
    prompt = [1, *(token.id for token in generated[:119])]
    scored = tokens_of(
        finish(engine, EngineRequest(0, prompt, SamplingParams(2, top_logprobs=2), scored_from=scored_from))[0]
    )
    assert [token.part for token in scored] == [ReplyPart.PROMPT] * (120 - scored_from) + [ReplyPart.PROSE] * 2
    for token, earlier in zip(scored[:-2], generated[scored_from - 1 : 119], strict=True):
        assert (token.id, token.logprob, token.alternatives) == (earlier.id, earlier.logprob, earlier.alternatives)
        assert min(token.rank, 3) == 1 + sum(logprob > token.logprob for _, logprob in token.alternatives)
    engine.scheduler.cache.audit([])
