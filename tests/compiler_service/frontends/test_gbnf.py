import pytest

from compiler_service import GrammarError, compile_grammar
from shared import Matcher, Vocabulary
from tests.support.matching import BYTES, accepts, takes


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= [a-z]+ "a"', ["aa", "zza"], ["a"]),
        ('root ::= root "-" "1" | "1"', ["1", "1-1-1"], ["1-"]),
        ('\ufeff# note\nroot ::= (\n  "#" | # inner\n  my-rule\n)\nmy-rule ::= "b" |\n "c"', ["#", "c"], ["note"]),
        (r'root ::= "\x41\u00e9\U0001F34B\n\"" [\]a-] [^\x00-a] .', ['Aé🍋\n"-猫\n'], ['Aé🍋\n"-a\n']),
        ('root ::= "a"{2} "b"{ 1, } "c"{0,100}', ["aab", "aabb" + "c" * 100], ["ab", "aab" + "c" * 101]),
        ('root ::= ("a"?){100000,} ("b"?){70,80}', ["", "a" + "b" * 80], ["b" * 81]),
        ("root ::= [xy]* [x] [xy]{28}", ["yx" + "y" * 28], ["x" + "y" * 29]),
        ('root ::= [] | ""', [""], ["a"]),
    ],
)
def test_language(source, good, bad):
    snapshot = compile_grammar(source, "gbnf")
    assert [text for text in good + bad if accepts(snapshot, text)] == good


def test_a_token_is_named_by_its_text_and_must_be_the_tokenizers():
    vocabulary, source = Vocabulary([*BYTES.tokens, b""], [256], {"<think>": 257}), 'root ::= <think> "a"'
    assert takes(Matcher(compile_grammar(source, "gbnf", vocabulary=vocabulary), vocabulary), 257, *b"a", 256)
    with pytest.raises(GrammarError, match="no added token <think>"):
        compile_grammar(source, "gbnf", vocabulary=BYTES)


@pytest.mark.parametrize(
    ("source", "message", "place"),
    [
        ('root ::= "a"\nx ::= "b" )', "unexpected", (2, 11)),
        ('root ::= "a', "unexpected", (1, 10)),
        ('root ::= "a"\nx ::= y', "'y' is not defined", (2, 7)),
        ('root ::= "a"\nroot ::= "b"', "defined twice", (2, 1)),
        ("root ::= [b-a]", "backwards", (1, 10)),
        ('root ::= "a"{2,1}', "backwards", (1, 13)),
        (r'root ::= "\d"', "not a valid escape", (1, 10)),
        ("root ::= <[12-3]>", "token numbers and rising ranges", (1, 10)),
        ("root ::= !<[x]>", "token numbers and rising ranges", (1, 10)),
        ('x ::= "b"\nroot ::= x root', "no text matches", (2, 1)),
        ('x ::= "a"', "no rule named 'root'", None),
    ],
)
def test_a_faulty_grammar_is_refused_with_its_line_and_column(source, message, place):
    with pytest.raises(GrammarError, match=message) as caught:
        compile_grammar(source, "gbnf")
    assert (caught.value.line, caught.value.column) == (place or (None, None))
