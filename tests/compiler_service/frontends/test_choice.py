import pytest

from compiler_service import GrammarError, compile_grammar
from tests.support.matching import assert_language, vocabulary_of


@pytest.mark.parametrize("options", [["yes", "yes sir", "a.*", "猫", "狗", "yes"], ["", "a"], [""]])
def test_a_choice_allows_exactly_its_texts(options):
    assert_language(compile_grammar(options, "choice"), options, vocabulary_of(options, "x狼"))


@pytest.mark.parametrize("options", [[], "ab", ["a", 1], ["\ud800"], None])
def test_a_choice_must_be_a_list_of_texts(options):
    with pytest.raises(GrammarError, match="a choice"):
        compile_grammar(options, "choice")
