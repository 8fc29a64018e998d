"""Small grammars that other engines get wrong, with texts to accept and reject. `cases.jsonl` is model-written."""

import json
from pathlib import Path

import pytest

from compiler_service import GrammarError, compile_grammar
from shared import Matcher, Snapshot
from tests.support.matching import accepts

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_bytes().splitlines()]


def each(*, refused):
    chosen = [case for case in CASES if case.get("refuse", False) == refused]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def masks_allow(snapshot, vocabulary, tokens):
    matcher = Matcher(snapshot, vocabulary)
    for token in (*tokens, min(vocabulary.stop_tokens)):
        if not matcher.mask()[token >> 5] >> (token & 31) & 1:
            return False
        matcher.accept(token)
    return True


@each(refused=False)
def test_texts_are_told_apart_by_bytes_and_by_a_real_tokenizers_masks(case, tokenizer, vocabulary):
    try:
        snapshot = Snapshot.from_bytes(compile_grammar(case["grammar"], case["kind"]).to_bytes())
    except GrammarError as error:
        assert case.get("may_refuse") and "past the limit of" in error.reason
        return
    for text in case["accept"] + case["reject"]:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert snapshot.special_names or accepts(snapshot, text) == (text in case["accept"]), text
        assert masks_allow(snapshot, vocabulary, tokens) == (text in case["accept"]), text


@each(refused=True)
def test_a_faulty_grammar_is_refused_with_its_place(case):
    with pytest.raises(GrammarError) as caught:
        compile_grammar(case["grammar"], case["kind"])
    assert caught.value.place is not None
