"""Grammars share caches, and what one has left there changes no reply of another."""

from benchmarks import tickets
from shared import Vocabulary
from tests.support.engines import Flat, compiled, constrained, engine_of, finish, tokens_of
from tests.support.schemas import is_valid

CHANGES = [
    ("quantity", {"maximum": 7}),
    ("quantity", {"minimum": 50}),
    ("customer", {"maxLength": 1}),
    ("customer", {"minLength": 9}),
    ("order_id", {"pattern": "^ORD-[0-9]{2}$"}),
    ("priority", {"enum": ["low", "l"]}),
]


def test_replies_are_the_same_alone_and_after_similar_grammars(awkward):
    def new_engine():
        vocabulary = Vocabulary(awkward.tokens, awkward.stop_tokens)
        return engine_of(Flat(vocabulary), vocabulary, encode=lambda text: [byte + 1 for byte in text.encode()])

    def replies(engine, grammar):
        requests = [constrained(n, grammar, 100 + 10 * n, awkward, seed=n) for n in range(3)]
        events = finish(engine, *requests)
        return [[token.id for token in tokens_of(events[request.id])] for request in requests]

    used = new_engine()
    for name, keywords in CHANGES:
        schema = tickets.schema()
        schema["properties"][name] |= keywords
        grammar = compiled(schema, "json_schema", awkward, whitespace="flexible")
        alone = replies(new_engine(), grammar)
        assert replies(used, grammar) == alone
        assert all(is_valid(schema, b"".join(awkward.tokens[token] for token in one).decode()) for one in alone)
