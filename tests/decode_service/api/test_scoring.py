"""`/v1/decisions` and `field_confidence` on a trained model, against transformers' own probabilities."""

import json
import math

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from decode_service.frontend.scoring.questions import Option, Question
from tests.support.models import SMALL_MODEL
from tests.support.services import serve

pytestmark = pytest.mark.slow

REVIEW = "I love this lamp. It is wonderful, and the best thing that I have ever bought!"
MOODS = ["positive", "positive and very enthusiastic", "negative", "neutral", "<|im_end|>", "très triste"]
MOOD = {"type": "choice", "name": "mood", "instructions": "What is the mood?", "choices": [{"value": m} for m in MOODS]}
PERSON = [
    {"role": "user", "content": "Write JSON with the name, age and job of this person: Maria is a nurse, aged 41."}
]
JOBS = ["nurse", "nurse practitioner", "doctor", "Nurse", None]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    flags = "--dtype", "float32", "--max-model-len", "1024", "--served-model-name", "small"
    with serve(SMALL_MODEL, tmp_path_factory.mktemp("scoring"), *flags) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def logprob():
    """Gives the log-probability of some tokens after a prompt."""
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32).requires_grad_(False)

    def of(prompt, tokens):
        rows = model(torch.tensor([prompt + tokens]), logits_to_keep=len(tokens) + 1).logits[0].log_softmax(1)
        return float(rows[range(len(tokens)), tokens].sum())

    return of


def shares(logprobs):
    return torch.tensor(logprobs).softmax(0).tolist()


def decide(served, questions, given=REVIEW, **fields):
    return served.client.decisions.create(model="small", input=given, questions=questions, **fields)


def choice(served, messages=PERSON, **fields):
    fields = {"field_confidence": True, "temperature": 0, "return_token_ids": True, "max_tokens": 60} | fields
    reply = served.client.chat.completions.create(model="small", messages=messages, extra_body=fields)
    return reply.choices[0].model_dump() | {"prompt": reply.prompt_token_ids}


def person(**changes):
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"enum": JOBS}} | changes
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def test_each_kind_of_question_has_the_probabilities_of_scoring_its_options(served, tokenizer, logprob):
    def prompt_of(instructions, values=()):
        messages = Question(instructions, [*map(Option, values)]).conversation([{"role": "user", "content": REVIEW}])
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def expected(instructions, values, names=None):
        def weight(name):
            replies = (f'The answer is "{name}{ending}' for ending in ('"', '".', '."'))
            spelled = {tuple(tokenizer.encode(one, split_special_tokens=True)) for one in replies}
            return math.log(sum(math.exp(logprob(prompt_of(instructions, values), [*one])) for one in spelled))

        return pytest.approx(shares([*map(weight, names or values)]), abs=2e-3)

    levels, typed = ["bad", "fair", "good"], [True, "true", False]
    questions = [
        MOOD,
        {"type": "predicate", "instructions": "Is it about a lamp?"},
        {"type": "score", "instructions": "How good is it?", "levels": [{"label": label} for label in levels]},
        {"type": "choice", "instructions": "Is it a review?", "choices": [{"value": value} for value in typed]},
    ]
    questions.append({"type": "choice", "instructions": "Size?", "choices": [{"value": "5"}, {"value": '5" wide'}]})
    mood, lamp, score, review, size = decide(served, questions).answers
    assert [one.probability for one in size.probabilities] == expected("Size?", ["5", '5" wide'], ["5", r"5\" wide"])
    assert [one.probability for one in mood.probabilities] == expected("What is the mood?", MOODS)
    best = max(mood.probabilities, key=lambda one: one.probability)
    assert (mood.name, mood.choice, mood.confidence) == ("mood", best.value, best.probability)
    words = [logprob(prompt_of("Is it about a lamp?"), tokenizer.encode(one)) for one in ("yes", "Yes", "no", "No")]
    assert lamp.probability == pytest.approx(sum(shares(words)[:2]), abs=2e-3)
    assert [one.probability for one in score.probabilities] == expected("How good is it?", levels)
    assert [(one.value, one.label) for one in score.probabilities] == [*enumerate(levels)]
    assert score.score == pytest.approx(sum(one.value * one.probability for one in score.probabilities))
    assert [one.value for one in review.probabilities] == typed
    assert [one.probability for one in review.probabilities] == expected(
        "Is it a review?", typed, ["true", r"\"true\"", "false"]
    )


def test_an_input_is_computed_once_for_all_questions_and_apart_for_each_cache_key(served, tokenizer):
    text, questions = REVIEW * 8, [{"type": "predicate", "instructions": f"Has it {n} words?"} for n in range(6)]
    length = len(tokenizer.encode(text))
    for key in ("one", "another"):
        usage = decide(served, questions, text, prompt_cache_key=key).usage
        assert length < usage.input_tokens - usage.input_tokens_details.cached_tokens < length + 6 * 50


def test_hundreds_of_options_are_weighed(served):
    numbers = {
        "type": "choice",
        "instructions": "Which number?",
        "choices": [{"value": str(n)} for n in range(100, 230)],
    }
    (answer,) = decide(served, [numbers], "The number is 157.").answers
    assert len(answer.probabilities) == 130 and sum(one.probability for one in answer.probabilities) == pytest.approx(1)


def test_an_input_may_be_a_conversation_with_json_and_calls(served):
    given = [
        {"role": "system", "content": "Be fair."},
        {"role": "user", "content": [{"type": "input_json", "data": {"review": REVIEW}}]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Five stars"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    reply = decide(served, [MOOD], given, safety_identifier="x")
    assert reply.answers[0].choice in MOODS and reply.guiderail == {"ignored_fields": ["safety_identifier"]}


@pytest.mark.parametrize(
    ("questions", "given", "cause"),
    [
        ([], REVIEW, "at least 1"),
        ([MOOD | {"choices": [{"value": "a"}] * 2}], REVIEW, "listed twice"),
        ([MOOD | {"choices": [{"value": "a"}]}], REVIEW, "at least 2"),
        ([MOOD | {"choices": [{"value": "a"}, {"value": 3}]}], REVIEW, "choices.1.value"),
        ([MOOD], [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}], "only text"),
        ([MOOD], [], "no message"),
        ([MOOD], REVIEW * 60, "context length"),
        ([MOOD] * 400, "a" * 50_000, "once for each question"),
    ],
    ids=range(8),
)
def test_what_cannot_be_decided_is_refused_with_the_cause(served, questions, given, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        decide(served, questions, given)


def test_confidence_changes_no_reply_and_is_absent_unless_asked_for(served):
    scored, plain = (choice(served, json_schema=person(), field_confidence=is_on) for is_on in (True, False))
    assert scored["token_ids"] == plain["token_ids"] and scored["logprobs"] is None
    assert [*scored["guiderail"]["confidence"]] == ["/name", "/age", "/job"]
    assert not plain["guiderail"].keys() & {"confidence", "probabilities"}


def test_an_enum_has_the_probabilities_of_its_whole_options(served, tokenizer, logprob):
    reply = choice(served, json_schema=person())
    before, _, rest = reply["message"]["content"].partition('"job":')
    prompt = reply["prompt"] + tokenizer.encode(before + '"job":')
    after = rest.rpartition('"')[2][0]
    expected = shares([logprob(prompt, tokenizer.encode(f" {json.dumps(job)}{after}")) for job in JOBS])
    probabilities = reply["guiderail"]["probabilities"]
    assert probabilities == {"/job": pytest.approx(dict(zip([*JOBS[:-1], "null"], expected, strict=True)), abs=0.011)}


def test_a_choice_is_weighed_through_its_stop_token(served, tokenizer, logprob):
    options, asked = (
        ["Paris", "Paris, France", "The capital", "Rome"],
        "What is the capital of France? Say only the city.",
    )
    reply = choice(served, [{"role": "user", "content": asked}], guided_choice=options)
    logprobs = [logprob(reply["prompt"], [*tokenizer.encode(one), tokenizer.eos_token_id]) for one in options]
    expected = dict(zip(options, shares(logprobs), strict=True))
    assert reply["guiderail"]["probabilities"] == {"": pytest.approx(expected, abs=0.011)}
    own = math.exp(logprobs[options.index(reply["message"]["content"])])
    assert reply["guiderail"]["confidence"] == {"": pytest.approx(own, rel=0.02)}


@pytest.mark.parametrize(
    ("name", "bent"),
    [
        ("name", {"type": "string", "maxLength": 3}),
        ("name", {"const": "Bob"}),
        ("name", {"type": "string", "format": "date"}),
        ("age", {"type": "integer", "maximum": 9}),
    ],
)
def test_a_value_that_the_grammar_pushed_the_model_into_scores_low(served, name, bent):
    free, pushed = (choice(served, json_schema=one)["guiderail"] for one in (person(), person(**{name: bent})))
    assert free["confidence"][f"/{name}"] > 0.5 > 0.02 > pushed["confidence"][f"/{name}"]


def test_an_option_that_the_mask_split_oddly_is_weighed_in_its_usual_tokens_too(served, tokenizer, logprob):
    options, asked = ["Positive", "Negative", "Neutral"], "Sentiment of 'I love it'? One word."
    reply = choice(served, [{"role": "user", "content": asked}], guided_choice=options)
    assert reply["token_ids"] != tokenizer.encode(reply["message"]["content"])
    logprobs = [logprob(reply["prompt"], [*tokenizer.encode(one), tokenizer.eos_token_id]) for one in options]
    assert [*reply["guiderail"]["probabilities"][""].values()] == pytest.approx(shares(logprobs), abs=0.011)


def test_a_choice_before_a_tail_is_scored_though_the_tail_is_cut(served):
    asked, options = [{"role": "user", "content": "Is the sky green?"}], ["Yes", "No", "Yes, it is"]
    reply = choice(served, asked, guided_choice=options, tail="text", max_tokens=6)
    assert reply["finish_reason"] == "length" and reply["guiderail"]["confidence"][""] > 0.01
    assert min(reply["guiderail"]["probabilities"][""].values()) > 0


def test_an_option_in_another_case_is_the_same_answer_unless_it_is_listed_too(served):
    def confidence(*names):
        return choice(served, json_schema=person(name={"enum": [*names]}))["guiderail"]["confidence"]["/name"]

    assert confidence("maria", "~") > 5 * confidence("maria", "mARIA")


def test_a_string_gains_nothing_from_being_repeated(served):
    made_up = {"type": "string", "pattern": "^Zorblax Quux$"}
    confidence = choice(served, json_schema=person(name=made_up, job=made_up))["guiderail"]["confidence"]
    assert confidence["/job"] == confidence["/name"] < 1e-6


def test_a_text_that_its_regex_cut_short_scores_low(served):
    asked = [{"role": "user", "content": "Say only this word: Maria"}]
    whole, cut = (choice(served, asked, regex=one)["guiderail"]["confidence"][""] for one in ("[A-Z][a-z]+", "Mar"))
    assert whole > 20 * cut


def test_a_closed_field_has_no_confidence_and_a_cut_one_no_entry(served):
    schema, style = person(job={"type": "string", "minLength": 9}), {"whitespace": "compact"}
    closed = choice(served, json_schema=schema, max_tokens=16, structured_outputs=style)["guiderail"]
    assert "/job" in closed["closed_fields"] and closed["confidence"]["/job"] == 0
    cut = choice(served, json_schema=schema, max_tokens=9, structured_outputs=style, on_budget="cut")["guiderail"]
    assert "/name" in cut["confidence"] and "/job" not in cut["confidence"]


def test_a_calls_arguments_are_scored_in_every_choice_of_a_stream(served):
    tools = [{"type": "function", "function": {"name": "save", "parameters": person(tags={"const": []})}}]
    fields = {"field_confidence": True, "seed": 1, "parallel_tool_calls": False}
    chunks = served.client.chat.completions.create(
        model="small", messages=PERSON, tools=tools, tool_choice="required", n=2, stream=True, extra_body=fields
    )
    details = [one.guiderail for chunk in chunks for one in chunk.choices if one.finish_reason]
    pointers = {f"/tool_calls/0/{name}" for name in ("name", "age", "job", "tags")}
    assert [({*one["confidence"]}, [*one["probabilities"]]) for one in details] == [
        (pointers, ["/tool_calls/0/job"])
    ] * 2


def test_confidence_needs_something_to_score(served):
    with pytest.raises(openai.BadRequestError, match="needs a constraint"):
        choice(served)
