import copy
import itertools
import json
from random import Random

import pytest
import regex
from jsonschema import Draft202012Validator

from benchmarks import tickets
from compiler_service import GrammarError, compile_grammar
from guiderail_shared.masks import reach
from guiderail_shared.matcher import cache
from shared import BannedTokenError, Matcher, Snapshot, Vocabulary
from tests.support.matching import BYTES, allowed, assert_language, one_by_one, takes, vocabulary_of, walk
from tests.support.schemas import is_valid, random_schema


def agrees_with_accept(vocabulary):
    def check(matcher, text, tokens):
        assert tokens == one_by_one(matcher, vocabulary), text

    return check


@pytest.mark.parametrize("seed", range(8))
def test_masks_equal_the_token_by_token_oracle_and_finished_walks_validate(seed, awkward):
    random, finished = Random(seed), 0
    while finished < 12:
        schema = random_schema(random)
        options = {
            "whitespace": random.choice(["flexible", "spaced", "compact"]),
            "key_order": random.choice(["declared", "any"]),
            "extra_keys": random.choice(["allow", "declared", "auto"]),
        }
        try:
            snapshot = Snapshot.from_bytes(compile_grammar(schema, vocabulary=awkward, **options).to_bytes())
        except GrammarError:
            continue
        for check in (agrees_with_accept(awkward), *[None] * 10):
            text = walk(snapshot, awkward, random, check, limit=60 if check else 400)
            assert text is None or is_valid(schema, text), (schema, text)
        finished += text is not None


def test_masks_over_a_real_vocabulary_equal_partial_matches_of_a_hand_written_regex(vocabulary, tokenizer):
    schema = {
        "properties": {
            "id": {"type": "integer", "minimum": 1, "maximum": 99},
            "tags": {"type": "array", "items": {"enum": ["low", "lower", None]}, "maxItems": 2},
        },
        "type": "object",
        "required": ["tags"],
        "additionalProperties": False,
    }
    gap, tag = r"[ \t\n\r]{0,32}", '("low"|"lower"|null)'
    pattern = rf'\{{~("id"~:~[1-9][0-9]?~,~)?"tags"~:~\[~({tag}~(,~{tag}~)?)?\]~\}}'
    oracle = regex.compile(pattern.replace("~", gap).encode())
    matcher, text = Matcher(compile_grammar(schema, vocabulary=vocabulary), vocabulary), b""
    for token in tokenizer.encode('{"id": 42,\n  "tags":["low", null]}'):
        pieces = enumerate(vocabulary.tokens)
        assert allowed(matcher) == {t for t, piece in pieces if piece and oracle.fullmatch(text + piece, partial=True)}
        matcher.accept(token)
        text += vocabulary.tokens[token]
    assert allowed(matcher) == vocabulary.stop_tokens


@pytest.mark.parametrize(
    "schema",
    [{}, {"maxLength": 7}, {"minLength": 5, "maxLength": 9}, {"pattern": "^[a-z ]+[0-9]?$"}, {"format": "uri"}],
)
@pytest.mark.parametrize("is_unique", [False, True])
def test_a_sweep_of_the_trie_finds_what_a_walk_does(schema, is_unique, vocabulary, monkeypatch):
    array = {"items": {"type": "string", **schema}, "type": "array", "minItems": 9, "uniqueItems": is_unique}
    snapshot, runs = compile_grammar(array, whitespace="compact"), []
    for gain in (10**9, 1):  # All but the shortest walks give way to a sweep, and then none does.
        monkeypatch.setattr(reach, "_SWEEP_GAIN", gain)
        runs.append([])
        walk(snapshot, Vocabulary(vocabulary.tokens, [2]), Random(0), lambda _, __, tokens: runs[-1].append(tokens), 25)
    assert runs[0] == runs[1]


def test_walks_over_a_real_vocabulary_validate(vocabulary):
    snapshot = compile_grammar(tickets.schema(), vocabulary=vocabulary, whitespace="spaced")
    texts = [walk(snapshot, vocabulary, Random(seed)) for seed in range(5)]
    assert all(is_valid(tickets.schema(), text) for text in texts)


def test_every_mask_of_a_finite_schema_is_that_of_its_enumerated_values():
    schema = {
        "type": "object",
        "properties": {
            "a": {"type": "integer", "minimum": 8, "exclusiveMaximum": 11},
            "ab": {"type": "array", "items": {"enum": [1, 10]}, "minItems": 1, "maxItems": 2},
            "b": {"anyOf": [{"const": "é"}, {"const": [8]}]},
        },
        "required": ["ab"],
    }
    values = [7, 8, 9, 10, 11, "é", [], [8], [1], [10], [1, 1], [1, 10], [10, 1], [10, 10], [1, 1, 1]]
    validator = Draft202012Validator(schema)
    orders = [order for size in range(4) for order in itertools.permutations(schema["properties"], size)]
    objects = [
        dict(zip(keys, chosen, strict=True))
        for keys in orders
        for chosen in itertools.product(values, repeat=len(keys))
    ]
    valid = [value for value in objects if validator.is_valid(value)]
    vocabulary = vocabulary_of(json.dumps(value, ensure_ascii=False) for value in objects)
    for key_order, expected in ("any", valid), ("declared", [value for value in valid if list(value) == sorted(value)]):
        snapshot = compile_grammar(schema, whitespace="spaced", key_order=key_order, extra_keys="declared")
        assert_language(snapshot, [json.dumps(value, ensure_ascii=False) for value in expected], vocabulary)


@pytest.mark.parametrize("start", ["", '{"a', '{"c":1,', '{"b":1,"', '{"x":{"a":1}', '{"":1,"a":1,"b'])
def test_a_key_cannot_repeat_however_it_is_split_into_tokens(start, awkward):
    matcher = Matcher(compile_grammar({"properties": {"c": {}}}), awkward)
    for byte in start.encode() or b"{":
        matcher.accept(byte + 1)
    assert allowed(matcher) == one_by_one(matcher, awkward)
    if not start:
        assert takes(matcher, awkward.tokens.index(b'"a":1,"b"'))
        assert not takes(matcher, awkward.tokens.index(b'"a":1,"a"'))


@pytest.mark.parametrize(
    ("pattern", "least", "most"), [("^a*b{40}$", 0, 60), ("^(aaa)*$", 50, 52), ("^(ab)*b?b?$", 45, 45), ("", 40, 70)]
)
def test_lengths_stay_exact_far_from_and_close_to_their_limits(pattern, least, most):
    schema = {"type": "string", "pattern": pattern, "minLength": least, "maxLength": most}
    vocabulary = vocabulary_of(['"aaaabbbb"', '"abab"', 'aaa"'])
    texts = [walk(compile_grammar(schema), vocabulary, Random(n), agrees_with_accept(vocabulary)) for n in range(10)]
    assert all(is_valid(schema, text) for text in texts)


def test_a_long_limit_reuses_one_mask_and_costs_no_more_bytes():
    short, long = (compile_grammar({"type": "string", "maxLength": most}) for most in (40, 65535))
    assert len(long.to_bytes()) <= len(short.to_bytes()) + 2
    matcher = Matcher(long, BYTES)
    matcher.accept(ord('"'))
    matcher.mask()
    reaches = cache.GrammarCache.of(BYTES).masks.reaches
    before = reaches.size
    for _ in range(500):
        matcher.accept(ord("a"))
        assert ord("a") in allowed(matcher)
    assert reaches.size - before < 2_000


@pytest.mark.parametrize("token", [ord("x"), 256, -1, 257])
def test_a_banned_token_raises_and_changes_nothing(token):
    matcher = Matcher(compile_grammar("ab", "regex"), BYTES)
    matcher.accept(ord("a"))
    with pytest.raises(BannedTokenError):
        matcher.accept(token)
    assert allowed(matcher) == {ord("b")}


def test_the_end_is_allowed_exactly_when_the_text_is_complete():
    matcher = Matcher(compile_grammar("ab?", "regex"), BYTES)
    assert (allowed(matcher), matcher.is_complete) == ({ord("a")}, False)
    matcher.accept(ord("a"))
    assert (allowed(matcher), matcher.is_complete, matcher.is_finished) == ({ord("b"), 256}, True, False)
    fork = copy.copy(matcher)
    matcher.accept(256)
    assert (allowed(matcher), matcher.is_finished, fork.is_finished) == ({256}, True, False)


def test_a_mask_cannot_be_written_to():
    with pytest.raises(ValueError, match="read-only"):
        Matcher(compile_grammar(True), BYTES).mask()[0] = 0


def test_special_tokens_never_pass_as_text(vocabulary, tokenizer):
    matcher = Matcher(compile_grammar({"type": "string"}), vocabulary)
    matcher.accept(tokenizer.encode('"')[0])
    assert not allowed(matcher) & set(tokenizer.added_tokens_decoder)


def test_the_cache_stays_within_its_limit_while_live_matchers_go_on(monkeypatch, awkward):
    monkeypatch.setattr(cache, "CHECK_EVERY", 1)
    vocabulary, schema = Vocabulary(awkward.tokens, [0]), tickets.schema()
    cache.GrammarCache.of(vocabulary).limit = 30_000

    def check(matcher, text, tokens):
        assert cache.GrammarCache.of(vocabulary).masks.size + matcher._states.size <= 30_000
        agrees_with_accept(vocabulary)(matcher, text, tokens)

    assert is_valid(schema, walk(compile_grammar(schema, whitespace="compact"), vocabulary, Random(0), check))
