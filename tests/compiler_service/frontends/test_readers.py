"""Mutations of valid sources. Each gives a grammar without dead ends, or a `GrammarError`."""

import re
from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar
from tests.compiler_service.frontends.guidance_sources import USUAL
from tests.compiler_service.frontends.random_sources import lark_judge
from tests.support.matching import BYTES, walk
from tests.support.paths import EXAMPLES
from tests.support.seeds import seeds

REGEXES = [
    r"^(?!-)(?:[a-z0-9-]{1,8}\.)+(?P<top>com|org)$",
    r"(?i)[+-]?\d{1,3}(?:,\d{3})*?(?<=0)\b[^\x00-\u00ff\]]",
    r"(?x) a | \N{LEMON} (?#note) (?s:.){,2} \U0001F347 [\0-\17]",
]
SOURCES = {
    "regex": REGEXES,
    "pattern": [REGEXES[0], r"^(?<name>\p{Lu}|\u{1F34B}|\ud83c\udf47)\cJ[^][\w-.]{2,}\/$"],
    "gbnf": [
        'root ::= item ("," ws item){0,3} # a list\n'
        'item ::= [a-z\\u00e9]+ | "(" root? ")" |\n  "\\x41\\n" .\nws ::= [ \\t]*\n',
        'root ::= ([^"\\\\] | "\\\\" ["n]){2,} a-b{100}\na-b ::= "" | "\\U0001F347"\n',
    ],
    "guidance": [USUAL[name] for name in ("calls in text", "json", "markup")],
    "lark": [
        (EXAMPLES / "grammars" / "arithmetic.lark").read_text(),
        'start: list{pair, ","} -> all\nlist{x, sep}: x (sep x)~0..2\n!pair.2: KEY ["=" (N | "on"i)]\n'
        'KEY.3: ("a".."f" | /[_\\x41]/i)+\n%import common.INT -> N\n%import common (WS, C_COMMENT)\n'
        '%ignore WS\n%ignore C_COMMENT\n%extend pair: "-"\n%override N: /[0-9]/\n',
    ],
}
PIECES = [
    *"()[]{}<>|*+?.,:^$~-!\"'/\\%#= \n\t\0aA_09é\ud800",
    *("(?", "(?<", "(?i)", "(?P=top)", r"\1", r"\x", r"\u", r"\U", r"\p{", "{99999999999}", "~-1", "..", "->", "::="),
    *("%import ", "%declare ", "%ignore ", "%extend ", "%override ", "start", "root", '""', "//", "9" * 5000),
]


def mutated(random, source):
    parts = re.findall(r"\w+|.", source, re.DOTALL) if random.random() < 0.7 else list(source)
    for _ in range(random.choice((1, 1, 2, 4))):
        at, other, size = random.randrange(len(parts)), random.randrange(len(parts)), random.randint(1, 4)
        new = random.choice([[""], [random.choice(PIECES)], parts[other : other + size]])
        parts[at : at + random.choice((0, 1, size))] = new
    return "".join(parts)


def is_valid(kind, source, text):
    """GBNF and ECMA-262 have no judge in Python, and llguidance has tests of its own."""
    return re.fullmatch(source, text) if kind == "regex" else kind != "lark" or lark_judge(source)(text)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # Of `re` and Lark, on odd sources.
@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("seed", seeds(1))
def test_a_mutated_source_compiles_or_is_a_grammar_error(seed, kind):
    random, outcomes = Random(seed), set()
    for _ in range(120):
        source = mutated(random, random.choice(SOURCES[kind]))
        try:
            snapshot = compile_grammar({"pattern": source}) if kind == "pattern" else compile_grammar(source, kind)
        except GrammarError as error:
            outcomes.add("refused")
            assert error.reason and (error.line or 1) <= source.count("\n") + 1, (source, error)
            continue
        outcomes.add("compiled")
        if not snapshot.special_names:
            text = walk(snapshot, BYTES, random, limit=30)
            assert text is None or is_valid(kind, source, text), (source, text)
    assert outcomes == {"compiled", "refused"}
