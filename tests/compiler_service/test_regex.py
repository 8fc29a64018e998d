import itertools
import json
import re
from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar
from tests.support.matching import BYTES, accepts, assert_language, vocabulary_of, walk

TEXTS = ["".join(chars) for size in range(4) for chars in itertools.product("abB1é🍋", repeat=size)]


def random_regex(random, depth=3):
    if not depth or random.random() < 0.2:
        return random.choice(["a", "b", "é", ".", "[ab]", "[^a]", r"\d", r"\D", "[à-🍓]", "(?i:b)", "^", "$", ""])
    left, right = random_regex(random, depth - 1), random_regex(random, depth - 1)
    repeat = random.choice(["*", "+", "?", "{2}", "{0,2}", "{2,}", "+?"])
    return random.choice([left + right, left + right, f"({left}|{right})", f"({left}){repeat}"])


@pytest.mark.parametrize("seed", range(5))
def test_a_regex_is_a_full_match_and_a_pattern_is_a_search(seed):
    random = Random(seed)
    for source in (random_regex(random) for _ in range(25)):
        for kind, grammar, oracle, write in (
            ("regex", source, re.fullmatch, str),
            ("json_schema", {"type": "string", "pattern": source}, re.search, json.dumps),
        ):
            try:
                snapshot = compile_grammar(grammar, kind)
            except GrammarError:
                assert not any(oracle(source, text) for text in TEXTS), source
                continue
            for text in TEXTS:
                assert accepts(snapshot, write(text)) == bool(oracle(source, text)), (kind, source, text)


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
        ("ab[z-a]", "position 3"),
        (r"(a)\1", "backreference"),
        ("(?=a)a", "lookaround"),
        (r"\ba", "word boundary"),
        ("a++a", "possessive"),
        ("a^b", "no text matches"),
        ("[xy]*x[xy]{28}", "limit"),
        ("((a{999}){999}){999}", "limit"),
        ("a{99999999999999999999}", "broken"),
        ("(" * 5000 + ")" * 5000, "limit"),
    ],
    ids=range(10),
)
def test_a_regex_that_cannot_be_enforced_is_refused(source, message):
    with pytest.raises(GrammarError, match=message):
        compile_grammar(source, "regex")
