from compiler_service import compile_grammar
from guiderail_shared.matcher import cache
from guiderail_shared.matcher.intent import intent_at, run_of
from shared import Vocabulary
from tests.support.matching import BYTES

CASES = [
    ({"type": "string"}, b'"abc'),
    ({"type": "string", "maxLength": 3}, b'"abc'),
    ({"type": "string", "maxLength": 40}, b'"abc'),
    ({"type": "string", "minLength": 3, "maxLength": 3}, b'"abc'),
    ({"type": "array", "items": {"type": "integer"}}, b"[12,3]"),
    ({"properties": {"a": {"type": "number"}}, "required": ["a"]}, b'{"a": 1.5}'),
]


def states_of(vocabulary):
    """Yield each state on the way through each case's text, with the run that the text ends in."""
    for schema, text in CASES:
        states = cache.GrammarCache.of(vocabulary).states(compile_grammar(schema), vocabulary)
        state = states.start()
        for byte in text:
            state = states.after(state, vocabulary.tokens.index(bytes([byte])))
            yield state, run_of(bytes([byte]))


def test_an_intent_that_another_grammar_has_left_is_the_one_that_would_be_computed():
    vocabulary = Vocabulary(BYTES.tokens, BYTES.stop_tokens)
    shared = cache.GrammarCache.of(vocabulary)
    for state, run in states_of(vocabulary):
        for own in (run, 0):
            assert shared.intents.at(state.threads, own) == intent_at(state.threads, own, shared.masks.reaches)


def test_intents_go_when_the_cache_passes_its_limit(monkeypatch):
    vocabulary = Vocabulary(BYTES.tokens, BYTES.stop_tokens)
    shared = cache.GrammarCache.of(vocabulary)
    for state, run in states_of(vocabulary):
        shared.intents.at(state.threads, run)
    monkeypatch.setattr(cache, "CHECK_EVERY", 1)
    shared.limit = shared.intents.size - 1
    assert shared.limit > 0
    shared.count_miss()
    assert shared.intents.size == 0
