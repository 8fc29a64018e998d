"""The routes and fields that are vLLM's and SGLang's own."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.decode_service.api.dialects.asking import (
    HELLO,
    SPACE,
    TOKENIZER,
    A,
    post,
)
from tests.support.models import END


def test_prompt_scores_are_those_of_transformers(served, folder):
    ids = TOKENIZER.encode("The quick brown fox jumps over the lazy dog, and over it again and again and again.")
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids])).logits[0, :-1]
    expected = logits[:, : len(TOKENIZER)].log_softmax(1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()
    batch = {"input_ids": [ids, ids], "return_logprob": True, "logprob_start_len": [0, 9], "top_logprobs_num": 2}
    replies = post(served, "generate", **batch, sampling_params={"max_new_tokens": 0}).json()
    for reply, start in zip(replies, (0, 9), strict=True):
        scores, tokens, _ = zip(*reply["meta_info"]["input_token_logprobs"], strict=True)
        assert (list(tokens), scores[0], reply["text"]) == (ids[start:], None, "")
        assert scores[1:] == pytest.approx(expected[start:], abs=1e-3)
        assert reply["meta_info"]["output_token_logprobs"] == []
    echoed = post(served, "v1/completions", prompt=ids, echo=True, logprobs=0, max_tokens=0).json()["choices"][0]
    assert echoed["logprobs"]["token_logprobs"] == [None, *(pytest.approx(one, abs=1e-3) for one in expected)]
    reply = post(served, "v1/completions", prompt=ids, prompt_logprobs=2, logprobs=1, max_tokens=1)
    (choice,) = reply.json()["choices"]
    first, *scored = choice["prompt_logprobs"]
    assert first is None and [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1]
    for token, row, logprob, entries in zip(ids[1:], logits[:, : len(TOKENIZER)], expected, scored, strict=True):
        order = row.argsort(descending=True).tolist()
        assert entries[str(token)]["logprob"] == pytest.approx(logprob, abs=1e-3)
        assert {int(one): entry["rank"] for one, entry in entries.items()} == {
            one: 1 + order.index(one) for one in (token, *order[:2])
        }


def test_generate_takes_batches_streams_and_both_forms_of_a_schema(served):
    params = [{"json_schema": '{"const": [1]}'}, {"json_schema": {"const": [2]}}, {"ebnf": 'root ::= "x"'}]
    replies = post(served, "generate", text=["a", "b", "c"], sampling_params=params).json()
    assert ["".join(reply["text"].split()) for reply in replies] == ["[1]", "[2]", "x"]
    plain = {"logit_bias": {A: 100}, "max_new_tokens": 3, "top_k": -1, "regex": None, "stop_regex": []}
    *frames, done = post(served, "generate", text="a", sampling_params=plain, stream=True).text.split("data: ")[1:]
    last = json.loads(frames[-1])
    assert (last["text"], last["meta_info"]["finish_reason"]) == ("aaa", {"type": "length", "length": 3})
    assert all("aaa".startswith(json.loads(frame)["text"]) for frame in frames) and done == "[DONE]\n\n"
    stopped = post(served, "generate", text="a", sampling_params=plain | {"stop": "aa"}).json()
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": "aa"}
    number = {"regex": r"[-+]?[0-9]+[ \n]*", "stop": [" ", "\n"], "logit_bias": {SPACE: 100}}
    assert post(served, "generate", text="a", sampling_params=number).json()["text"].lstrip("+-").isdigit()
    assert post(served, "generate", text="a", regex="z", sampling_params=plain).json()["text"] == "z"
    for params in ({"regex": "y"}, {"max_new_tokens": 0}):
        assert post(served, "generate", text="a", regex="z", sampling_params=params).status_code == 400
    for wrong in ({}, {"text": "a", "sampling_params": {"stop_regex": "a"}}, {"text": ["a"], "sampling_params": []}):
        assert post(served, "generate", **wrong).status_code == 400


def test_a_flush_forgets_prefixes_and_tokens_make_the_round_trip(served):
    def cached():
        return post(served, "generate", text="flushed", sampling_params={"max_new_tokens": 0}).json()["meta_info"]

    assert [cached()["cached_tokens"] for _ in range(2)][1] == 6
    assert post(served, "flush_cache").is_success and cached()["cached_tokens"] == 0
    tokens = post(served, "tokenize", prompt="猫<think>", return_token_strs=True).json()
    assert (tokens["tokens"], tokens["token_strs"][-1]) == (TOKENIZER.encode("猫<think>"), "<think>")
    assert post(served, "detokenize", tokens=tokens["tokens"]).json() == {"prompt": "猫<think>"}
    assert post(served, "detokenize", tokens=[-1]).status_code == 400


def test_a_prompt_is_truncated_and_token_ids_are_returned(served):
    def complete(**fields):
        fields = {"prompt": "ab" * 15_000 + "cd", "return_token_ids": True, "max_tokens": 1} | fields
        return post(served, "v1/completions", **fields).json()["choices"][0]

    assert complete(truncate_prompt_tokens=3)["prompt_token_ids"] == TOKENIZER.encode("bcd")
    assert complete(truncate_prompt_tokens=3, truncation_side="right", echo=True, regex="z")["text"] == "abaz"
    assert len(complete(truncate_prompt_tokens=-1, max_tokens=19_995, regex="z")["prompt_token_ids"]) == 5
    fields = {"messages": HELLO, "return_token_ids": True, "logit_bias": {END: 100}, "regex": "ab+"}
    whole = post(served, "v1/chat/completions", **fields, prompt_logprobs=0).json()
    assert whole["prompt_token_ids"] == post(served, "tokenize", **fields).json()["tokens"]
    assert [list(one) for one in whole["prompt_logprobs"][1:]] == [[str(one)] for one in whole["prompt_token_ids"][1:]]
    first, *rest = served.client.chat.completions.create(model="tiny", messages=HELLO, stream=True, extra_body=fields)
    joined = [token for chunk in rest for token in chunk.choices[0].token_ids]
    assert joined == whole["choices"][0]["token_ids"] == [*TOKENIZER.encode("ab"), END]
    assert first.prompt_token_ids == whole["prompt_token_ids"]
    assert post(served, "v1/chat/completions", **fields, prompt_logprobs=1, stream=True).status_code == 400
