import re
import sys

import pytest

from compiler_service import GrammarError, compile_grammar
from tests.compiler_service.frontends.random_sources import lark_judge
from tests.support.matching import accepts


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('start: /a+/ "a" | "b"', ["b"], ["aa"]),
        ("start: /a|ab/", ["a"], ["ab"]),
        (r'start: /[0-9]+(\.[0-9]+)?/ "." "x"', ["1.x", "1.5.x"], ["1.5x"]),
        ('start: "a" "bc" | "ab" "d"', ["abc", "abd"], ["ab"]),
        ('start: "if" "(" | NAME "="\nNAME: /[a-z]+/', ["if=", "if("], ["of("]),
        ('start: "a" " " "b"\n%ignore " "', ["a b", " a  b "], ["ab"]),
        ('start: /".*?"/', ['"a"'], ['"a"b"']),
        (r"start: /a(?!b)/ /[a-c]/ | /x\b/ /./ | /[y-z]+(?<!z)/", ["ac", "x-", "zy"], ["ab", "xa", "yz"]),
        ('start: A "x" | B "y"\nA.2: /a/\nB: /[ab]/', ["ax", "ay"], ["bx"]),
        ('start: "a"\n%extend start: "b"\nX: "x"\n%override X: "y"\n%extend start: X', ["a", "b", "y"], ["x"]),
        ('start: "é"i /k/i', ["ÉK", "é\u212a"], ["ek"]),
        (r"start: /\d\w\x2e/", ["٣é!"], ["aaa"]),
        ("start: N C_COMMENT\n%import common.NUMBER -> N\n%import common.C_COMMENT", ["007/* * */"], ["1/**/*/"]),
        ("start: WS\n%import unicode.WS", ["\xa0 "], ["a"]),
        ('start: e\ne: e e | "(" e ")" |', ["", "(()())()"], ["(()"]),
        ('start: f{g, "a"}\nf{t, x}: t{x} x\ng{x}: "<" x ">"', ["<a>a"], ["aa"]),
    ],
)
def test_texts_are_those_that_lark_parses(source, good, bad):
    snapshot = compile_grammar(source, "lark")
    assert [text for text in good + bad if accepts(snapshot, text)] == good
    assert list(filter(lark_judge(source), good + bad)) == good


@pytest.mark.parametrize(
    ("source", "message", "place"),
    [
        ('start: "a"\nx: "b" )', "Unexpected token", (2, 8)),
        ('start: "a"\n  | other', "not defined", (2, 5)),
        ('start: A\nA: "a" B', "not defined", (2, 8)),
        ('start: "a"\n%extend other: "b"', "wasn't defined", (2, 9)),
        ('start: A\nA: "a" A?', "Recursion", (2, 1)),
        ("start: A\n%declare A", "no text", (1, 8)),
        ("start: A\nA: /a*/", "empty text", (2, 1)),
        ('start: "a"\n  | /(b)\\1/', "backreference", (2, 6)),
        ("start: A\nA: /[b-a]/", "bad character range", (2, 1)),
        ('start: "a" B\nB: /(?<=a)b/', "before its own match", (2, 1)),
        ("start: B\nB: /^b/", "anchor at the start", (2, 1)),
        ("start: B\nB: /b(a|)*/", "repeated choice that can be empty", (2, 1)),
        ('// endless\nstart: "a" start', "no text matches", (2, 1)),
        ("start: A A\nA: /a+/", "no text matches", (1, 1)),
        ('root ::= "a"', "GBNF", (1, 6)),
        ('other: "a"', "no rule named 'start'", None),
    ],
)
def test_a_faulty_grammar_is_refused_with_its_line_and_column(source, message, place):
    with pytest.raises(GrammarError, match=message) as caught:
        compile_grammar(source, "lark")
    assert (caught.value.line, caught.value.column) == (place or (None, None))


@pytest.mark.parametrize(
    ("regex", "lost"),
    [
        ("<|<=|>|>=", ["<=", ">="]),
        (r"\d+|\d+\.\d+", ["0.0"]),
        (r"[a-z]+|[a-z]+(-[a-z]+)?", ["a-a"]),
        ("x(in|int|o)+", ["xint"]),
        ("(?i:get|get all)", ["GET ALL"]),
        ("[0-9]{1,900}(s|sec)", ["0sec"]),
        ("<=|<", []),
        ("(a|ab)c", []),
        ("[a-z]+|if", []),
        (r'"(.|\n)*?"', []),
        ("a{300}|a{1,5}b", []),
    ],
)
def test_a_branch_that_can_never_match_is_a_warning_with_its_place_and_the_cure(regex, lost):
    source = f"start: T\n\nT: /{regex}/"
    warnings, parses = compile_grammar(source, "lark").report.warnings, lark_judge(source)
    assert [re.findall("'(.*)'", one.message)[0] for one in warnings] == lost
    assert all(one.place == "line 3, column 1" and "longer branch first" in one.message for one in warnings)
    assert all(re.fullmatch(regex, text) and not parses(text) for text in lost)


def test_the_terminals_that_come_with_lark_give_no_warning():
    names = "SIGNED_NUMBER, ESCAPED_STRING, C_COMMENT, CNAME, NEWLINE"
    source = f'start: {names.replace(",", " |")} | OP\nOP: "<" | "<="\n%import common ({names})'
    assert not compile_grammar(source, "lark").warnings


def test_a_greedy_terminal_adds_no_rules_where_nothing_could_extend_it():
    rules = 'start: "(" list ")"\nlist: item | list "," item\nitem: start | ITEM\n'
    fixed, greedy = (compile_grammar(f"{rules}ITEM: {one}", "lark") for one in ('"a"', "/'([^']|''){0,9}'|[a-z]+/"))
    assert len(greedy.rules) == len(fixed.rules)
    assert accepts(greedy, "(ab,('c''d'))")


@pytest.mark.parametrize("path", ["private", ".private", "folder.private", ".folder.private", ".common"])
def test_an_import_never_reads_a_file(path, tmp_path, monkeypatch):
    """Lark would look beside the main script and in the working directory."""
    (tmp_path / "folder").mkdir()
    for name in ("private", "folder/private", "common"):
        (tmp_path / f"{name}.lark").write_text('WORD: "hidden"\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "main.py"), raising=False)
    assert lark_judge("start: WORD\n%import .private.WORD")("hidden")
    with pytest.raises(GrammarError, match="only the grammars that come with Lark") as caught:
        compile_grammar(f"start: WORD\n%import {path}.WORD", "lark")
    assert caught.value.line == 2
