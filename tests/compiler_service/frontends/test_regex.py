import json
import re
from random import Random

import pytest
import regex

from compiler_service import GrammarError, compile_grammar
from tests.support.matching import BYTES, accepts, assert_language, vocabulary_of, walk


@pytest.mark.parametrize("source", [r"\w{3}\W\s\S", r"(?i)[^k-sß]{4}ǅ", r"(?a)\w\D", r"(?s).{5}", r"(?x) a \  b # c"])
def test_walks_through_unicode_classes_match(source):
    snapshot = compile_grammar(source, "regex")
    assert all(re.fullmatch(source, walk(snapshot, BYTES, Random(seed))) for seed in range(100))


def test_masks_are_exact_inside_characters():
    texts = [f"𠮷{first}{second}" for first in "🍇🍈🍉" for second in ("", "猫", "狗")]
    assert_language(compile_grammar("𠮷[🍇-🍉](猫|狗)?", "regex"), texts, vocabulary_of(texts, "🍔狼"))


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d\w$", "1a", "٣a"),
        (r"^[^\d]\W$", "a-", "٣-"),
        (r"^\s$", "\u00a0", "\x1c"),
        (r"^a.$", "ab", "a\r"),
        (r"^a$", "a", "a\n"),
        (r"^\p{Lu}[\P{L}x]$", "É1", "Éa"),
        (r"^(?<name>\u{1F34B}|\ud83c\udf47)\cJ[^]$", "🍇\n\n", "🍇\n"),
        (r"^[\w-.]+[a[]$", "a-.[", "a,["),
        (r"^(a[]|b)\/$", "b/", "a/"),
    ],
)
def test_patterns_are_read_as_ecma_262(pattern, good, bad):
    snapshot = compile_grammar({"pattern": pattern})
    assert (accepts(snapshot, json.dumps(good)), accepts(snapshot, json.dumps(bad))) == (True, False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ab[z-a]", "line 1, column 4"),
        (r"(a)\1", "backreference"),
        ("(?>a)a", "atomic group"),
        ("a(?=(?<=a))", "nested with another lookaround"),
        ("a++a", "possessive"),
        ("a^b", "no text matches"),
        ("a{99999999999999999999}", "broken"),
        ("(" * 5000 + ")" * 5000, "limit"),
    ],
    ids=range(8),
)
def test_a_regex_that_cannot_be_enforced_is_refused(source, message):
    with pytest.raises(GrammarError, match=message):
        compile_grammar(source, "regex")


@pytest.mark.parametrize("source", [r"\p{Lu}\p{Ll}+", r"[\p{Greek}\d-]\P{L}*", r"[^\pL\s]\p{Script=Cyrillic}"])
@pytest.mark.parametrize("kind", ["regex", "lark"])
def test_unicode_properties_are_those_of_the_regex_module(kind, source):
    snapshot = compile_grammar(source if kind == "regex" else f"start: /{source}/", kind)
    for text in ("Émile", "Жук", "émile", "A1", "λ", "λ12", "-!", "7ж", " ж"):
        assert accepts(snapshot, text) == bool(regex.fullmatch(source, text)), text
