import copy
import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from benchmarks import tickets
from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import Capacity
from decode_service.engine.messages import EngineRequest, SamplingParams, TokenOrigin
from decode_service.engine.structured.grammar import plain_encoder
from shared import Vocabulary
from tests.support.engines import Flat, as_bytes, compiled, constrained, engine_of, finish, reply, tokens_of
from tests.support.models import SMALL_MODEL, runner_of


def run(tokenizer, source, kind="regex", **sampling):
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    encode = plain_encoder(copy.deepcopy(tokenizer.backend_tokenizer))
    request = constrained(0, compiled(source, kind, vocabulary), 60, vocabulary, **sampling)
    tokens = tokens_of(finish(engine_of(Flat(vocabulary), vocabulary, encode=encode), request)[0])
    return [(vocabulary.tokens[token.id], token.origin) for token in tokens]


def forced(*pieces):
    return [(piece, TokenOrigin.FORCED) for piece in pieces]


def test_forced_text_is_tokenized_naturally_and_its_last_token_is_left_to_the_model(tokenizer):
    schema = {"type": "object", "properties": {"customer_tags": {"type": "array"}}, "required": ["customer_tags"]}
    tokens = run(tokenizer, schema, "json_schema", logit_bias={tokenizer.encode(' ["')[0]: 100})
    assert tokens[:6] == [*forced(b'{"', b"customer", b"_", b"tags", b'":'), (b' ["', TokenOrigin.SAMPLED)]


def test_a_forced_run_that_ends_inside_a_character_stops_before_it(tokenizer):
    texts = set()
    for seed in range(8):
        tokens = run(tokenizer, "The word is: [猫狗] indeed", seed=seed)
        assert tokens[:4] + tokens[-1:] == forced(b"The", b" word", b" is", b":", b" indeed")
        texts.add(b"".join(piece for piece, _ in tokens).decode())
    assert texts == {"The word is: 猫 indeed", "The word is: 狗 indeed"}


def test_the_name_of_a_special_token_is_forced_as_text(tokenizer):
    pieces, origins = zip(*run(tokenizer, ["a <|im_end|> b"], "choice"), strict=True)
    assert (b"".join(pieces), set(origins)) == (b"a <|im_end|> b", {TokenOrigin.FORCED})


def test_sentencepiece_adds_no_space_and_a_normalizer_changes_no_forced_text():
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=["\n", "²", "2"], show_progress=False)
    backend.train_from_iterator(["name:name value"] * 9, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert run(tokenizer, "name value") == forced(b"name", b" value")
    assert b"".join(piece for piece, _ in run(tokenizer, "name²")) == "name²".encode()


def test_forced_tokens_obey_the_budget_and_survive_preemption():
    grammar, model = compiled("[ab](tick tock ){40}[0-9]{9}"), Flat()
    engine = engine_of(model, capacity=Capacity(420, 500), encode=as_bytes)
    budgets = (410, 410, 410, 25)
    events = finish(engine, *(constrained(n, grammar, most, closes=False, seed=n) for n, most in enumerate(budgets)))
    assert engine.scheduler.preemptions
    assert [len(reply(events[n])) for n in range(4)] == list(budgets)
    assert [events[n][-1].finish for n in range(4)] == ["stop"] * 3 + ["length"]
    assert all(reply(events[n])[1:401] == b"tick tock " * 40 for n in range(3))
    assert len(model.passes) < 50


def test_guessing_stops_where_it_does_not_pay_and_resumes_where_it_does():
    engine = engine_of(model := Flat(), free_rows=8)
    finish(engine, EngineRequest(0, [1], SamplingParams(600, logit_bias=dict.fromkeys(range(97, 123), 100))))
    assert sum(model.passes[300:]) < 1.3 * len(model.passes[300:])
    model.passes.clear()
    finish(engine, EngineRequest(0, [1], SamplingParams(600, logit_bias={97: 100})))
    assert len(model.passes) < 100


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_with_the_real_model_drafts_save_passes_and_change_nothing(temperature, tokenizer, vocabulary):
    model = runner_of(Checkpoint.find(SMALL_MODEL), len(vocabulary), 1000)
    grammar = compiled(tickets.schema(), "json_schema", vocabulary)
    requests = [
        EngineRequest(
            number,
            tokenizer.apply_chat_template(tickets.case(number).messages, add_generation_prompt=True).input_ids,
            SamplingParams(60, temperature=temperature, seed=number, stop_tokens=vocabulary.stop_tokens),
            grammar if number else None,
            closes=True,
        )
        for number in range(3)
    ]
    without, drafting = (
        finish(engine_of(model, vocabulary, Capacity(500, 1000), encode=tokenizer.encode, free_rows=rows), *requests)
        for rows in (0, 20)
    )
    for number in range(3):
        assert reply(drafting[number], vocabulary) == reply(without[number], vocabulary)
        assert len(drafting[number]) < 0.7 * len(without[number])
    assert list(json.loads(reply(drafting[1], vocabulary))) == tickets.schema()["required"]
