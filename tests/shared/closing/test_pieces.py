import pytest

from compiler_service import compile_grammar
from guiderail_shared.closing import pieces
from guiderail_shared.closing.pieces import ClosingPieces
from guiderail_shared.grammar.rules import Lexeme
from guiderail_shared.parser.finishing import finish, padding_ranks
from guiderail_shared.tokens.trie import Trie
from tests.support.matching import BYTES


@pytest.mark.parametrize("pattern", ["", "^(aaa)*$", "^(é|bcd)x*$", "^a*b{4}$"])
def test_a_cached_ending_is_the_one_searched_for_under_each_bound(pattern):
    cache, padding, compared = ClosingPieces(Trie(BYTES.tokens)), padding_ranks([b"zzz"]), 0
    for least, most in (0, 40), (0, 4), (5, 7), (6, 6):
        snapshot = compile_grammar({"type": "string", "pattern": pattern, "minLength": least, "maxLength": most})
        (lexeme,) = (symbol for symbol in snapshot.symbols if isinstance(symbol, Lexeme) and symbol.length)
        for state in filter(lexeme.automaton.continues, range(len(lexeme.automaton))):
            for length in range(8):
                if lexeme.length.admits(length, state):
                    expected = finish(lexeme, (state, length), padding=padding)
                    assert cache.ending(lexeme, state, length, padding) == expected
                    compared += 1
    assert compared > 100


def test_spellings_stay_within_their_limit(monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_BYTES", 5_000)
    cache = ClosingPieces(Trie(BYTES.tokens))
    for number in [*range(200)] * 2:
        assert cache.spelling(b"%d" % number) == tuple(b"%d" % number)
        assert 0 < cache.size <= 5_000
