from random import Random

from benchmarks import tickets
from compiler_service import compile_grammar
from guiderail_shared.matcher import cache
from shared import Matcher, Vocabulary
from tests.support.matching import BYTES, walk


def test_the_size_follows_each_grammar_as_it_grows_and_is_freed(monkeypatch):
    monkeypatch.setattr(cache, "CHECK_EVERY", 1)
    vocabulary, random = Vocabulary(BYTES.tokens, BYTES.stop_tokens), Random(0)
    shared, snapshots = cache.GrammarCache.of(vocabulary), [compile_grammar(tickets.schema(n)) for n in range(4)]
    while snapshots:
        walk(random.choice(snapshots), vocabulary, random)
        sizes = [Matcher(snapshot, vocabulary)._states.size for snapshot in snapshots]
        shared.count_miss()
        assert shared.size == shared.masks.size + shared.pieces.size + shared.intents.size + sum(sizes)
        snapshots.pop()
