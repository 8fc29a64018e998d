"""llguidance's dialect of Lark, judged by llguidance."""

import copy
from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar
from compiler_service.frontends.guidance.common import COMMON
from shared import Matcher
from tests.compiler_service.frontends.guidance_sources import USUAL, random_guidance
from tests.support.guidance_judge import END, NAMED, VOCABULARY, Judge
from tests.support.matching import accepts, allowed, takes
from tests.support.seeds import seeds

CLOSERS = {*b')]}";\n>', *NAMED.values()}
KINDS = [set(b"abcfx"), set(b"0123456789"), {byte for byte in range(0x20, 0x7F) if not chr(byte).isalnum()}]


def language(snapshot, alphabet, longest):
    """All of its texts over these tokens, up to a length. No prefix is a dead end."""
    found, pending = set(), [((), Matcher(snapshot, VOCABULARY))]
    for tokens, matcher in pending:
        options = allowed(matcher)
        assert options
        found |= {tokens} if END in options else set()
        for token in options.intersection(alphabet) if len(tokens) < longest else ():
            pending.append(((*tokens, token), onward := copy.copy(matcher)))
            onward.accept(token)
    return found


def chooser(random):
    """Picks among the allowed tokens. Later steps favour closing."""

    def choose(tokens, step):
        kinds = [CLOSERS] if random.random() < min(step / 60, 0.7) else [*KINDS, *KINDS, set(tokens)]
        options = [sorted(kind.intersection(tokens)) for kind in kinds]
        return random.choice(random.choice(list(filter(None, options)) or [tokens]))

    return choose


def walk(snapshot, choose, limit):
    matcher, tokens = Matcher(snapshot, VOCABULARY), []
    while len(tokens) < limit:
        if (token := choose(sorted(allowed(matcher)), len(tokens))) == END:
            return tokens
        matcher.accept(token)
        tokens.append(token)
    return None


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('start: /a+/ "a" | "b"', ["b"], ["aa"]),
        ("start: /a|ab/", ["a", "ab"], ["b"]),
        (r'start: /[0-9]+(\.[0-9]+)?/ "." "x"', ["1.5.x"], ["1.x"]),
        ('start: "a" "bc" | "ab" "d"', ["abd"], ["abc"]),
        ('start: "if" "(" | NAME "="\nNAME: /[a-z]+/', ["if=", "if("], ["of("]),
        ('start: "a" "b"\n%ignore " "', ["a  b"], [" ab", "ab "]),
        ('%llguidance {"allow_initial_skip": true}\nstart: "a"\n%ignore " "', [" a"], ["a "]),
        ('%llguidance {"ignore_once": true}\nstart: "a" "b"\n%ignore / {1,2}/', ["a  b"], ["a   b"]),
        ('start: "a" " " "b" | "c"\n%ignore " "', ["c"], ["a b"]),
        ('start: /".*?"/', ['"a"', '"a"b"'], ['"a']),
        ('start: "a"{2} "b"{1,} ("c" | "d"){,2} "e"~1..2', ["aabe", "aabbcdee"], ["abe", "aabccce"]),
        ('start: "é"i /k/i', ["ÉK", "é\u212a"], ["ek"]),
        (r"start: /\d\w\x2e/", ["٣é."], ["1aa"]),
        (r"start: /[\p{Greek}&&\p{Ll}][[:digit:]--5](?x: a  b )/", ["\u03b14ab"], ["\u03b15ab", "\u03914ab"]),
        (r"start: /^a$/ /\/\x{1F34B}/", ["a/🍋"], ["a"]),
        ('start: x "!"\nx[lazy]: /[0-9]+/', ["1!"], ["12!"]),
        ('start: x "!"\nx[suffix="--"]: /.*/', ["a-b--!", "--!"], ["a---!", "a!"]),
        ('start: x "!"\nx[stop=/;|,/, stop_capture="end"]: /[a-z]*/', ["a;!", ",!"], ["a!"]),
        ('start: x ";!"\nx[stop=";"]: /.*/', ["a;!"], ["a;;!"]),
        ('start: x "!"\nx[lazy]: /[a-z]{0,2000};/', ["a" * 2000 + ";!"], ["a" * 2001 + ";!"]),
        ("start: L\nL: /[a\\n]*/ & ~/(?s:.*)\\n\\n(?s:.*)/ | /b+/", ["a\na", "", "bb"], ["a\n\na"]),
        ('start: T ";"\nT: "<" (/[a-c]{2}/ & ~"ab")+', ["<baac;"], ["<baab;"]),
        (
            'start: sum | /[a-z ]+!/\nsum: sum " + " /[a-z]/ | item\nitem: /[a-z]/ | "(" sum ")" | "1" item sum',
            ["(a + b) + c", "a b!"],
            ["a + b"],
        ),
        (
            'start: x\nx: "not" x | x "or" x | "(" x ")" | /[a-z]+/ | "1"\n%ignore " "',
            ["1orb", "not a orb", "not or b", "(not)orb"],
            ["not or1 1"],
        ),
        ('start: my-rule # note\nmy-rule: "a" // note\n  | "\\u00e9\\"" -> alias', ["a", 'é"'], ["note"]),
        ('start: "=" %json {"type": "integer", "maximum": 20} ";"', ["=20;"], ["=21;", "= 2;"]),
        (
            'start: %json {"items": {"const": 1}, "type": "array", "x-guidance": {"whitespace_flexible": false}}',
            ["[1,1]"],
            ["[1, 1]"],
        ),
    ],
)
def test_texts_are_those_that_llguidance_accepts(source, good, bad):
    snapshot, judge = compile_grammar(source, "guidance"), Judge(source)
    assert [text for text in good + bad if accepts(snapshot, text)] == good
    assert [text for text in good + bad if judge.accepts(text.encode())] == good


@pytest.mark.parametrize("name", COMMON)
def test_a_common_terminal_is_llguidances(name):
    source, choose = f"start: {name}\n%import common.{name}", chooser(Random(0))
    snapshot, judge = compile_grammar(source, "guidance"), Judge(source)
    alphabet = b'"\\\na' if "STRING" in name else b"/*\na" if "COMMENT" in name else b"1.e-_\r\n"
    assert language(snapshot, alphabet, 4) == judge.language(alphabet, 4)
    texts = filter(None, (judge.walk(choose, 8) for _ in range(6)))
    assert all(takes(Matcher(snapshot, VOCABULARY), *tokens, END) for tokens in texts)


@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize("seed", seeds(1))
def test_a_walk_through_either_engines_masks_is_accepted_by_the_other(seed, name):
    snapshot, judge, choose = compile_grammar(USUAL[name], "guidance"), Judge(USUAL[name]), chooser(Random(seed))
    ours = [tokens for _ in range(10) if (tokens := walk(snapshot, choose, 400)) is not None]
    theirs = [tokens for _ in range(10) if (tokens := judge.walk(choose, 400)) is not None]
    assert ours and theirs and not snapshot.warnings
    assert [tokens for tokens in ours if not judge.accepts(tokens)] == []
    assert [tokens for tokens in theirs if not takes(Matcher(snapshot, VOCABULARY), *tokens, END)] == []


@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize("seed", seeds(1))
def test_a_random_grammar_has_llguidances_texts_or_warns_that_it_has_fewer(seed, is_flat):
    random, alphabet = Random(seed), (*b"ab ", NAMED["<think>"])
    for source in (random_guidance(random, is_flat=is_flat) for _ in range(20 if is_flat else 3)):
        theirs = Judge(source).language(alphabet, 4)
        try:
            snapshot = compile_grammar(source, "guidance")
        except GrammarError as error:
            assert "competes" in error.reason or ("no text matches" in error.reason and not theirs), source
            continue
        ours, is_narrowed = language(snapshot, alphabet, 4), any("competes" in one for one in snapshot.warnings)
        assert ours <= theirs if is_narrowed else ours == theirs, source


def test_json_is_written_as_the_options_say():
    source = 'start: "=" %json {"properties": {"a": {"const": 1}}, "required": ["a"], "type": "object"}'
    compact = compile_grammar(source, "guidance", whitespace="compact", extra_keys="declared")
    texts = ['={"a":1}', '={"a": 1}', '={"a":1,"b":2}']
    assert [text for text in texts if accepts(compact, text)] == texts[:1]
    assert all(accepts(compile_grammar(source, "guidance"), text) for text in texts)


def test_a_large_repeat_adds_no_states():
    small, large = (f'start: (/[^;]{{1,{most}}}/ ";"){{2,{most}}}' for most in (1_000, 900_000))
    assert compile_grammar(large, "guidance").report.states == compile_grammar(small, "guidance").report.states


def test_a_terminal_that_can_never_end_is_named():
    (warning,) = compile_grammar('start: TEXT "." | "!"\nTEXT: /a(?s:.*)/', "guidance").warnings
    assert warning.startswith("TEXT can never end") and warning.endswith("(at line 2, column 1)")


@pytest.mark.parametrize(
    ("source", "message", "place"),
    [
        ('start: p::0x0\np::_: "a" p::set_bit(0) %if bit_clear(0)', "parametric rules", (1, 9)),
        ("start: x\nx[max_tokens=3]: /a*/", "max_tokens is not supported", (2, 3)),
        ("start: x\nx[temperature=0.5]: /a*/", "temperature is not supported", (2, 3)),
        ("start: x\nx[eager]: /a*/", "attribute eager", (2, 3)),
        ("start: @other", "other grammars", (1, 8)),
        ('start: %lark { start: "a" }', "%lark", (1, 8)),
        ('start: %int_ranges {"min": 1, "max": 9}', "%int_ranges", (1, 8)),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "allow_invalid_utf8", (1, 1)),
        ('start: A\nA.2: "a"', "priorities", (2, 2)),
        ('start: list{"a"}\nlist{x}: x+', "templates", (1, 12)),
        ("start: A\n%declare A", "%declare", (2, 1)),
        ("start: A\n%import python.NAME -> A", "'common'", (2, 9)),
        ("start: A\n%import common.A", "no terminal A", (2, 1)),
        ("start: /a(?=b)/", "lookaround", (1, 8)),
        (r'start: "a" /\bb/', "word boundary", (1, 12)),
        ("start: /[b-a]/", "backwards", (1, 8)),
        ('start: "a"{2,1}', "backwards", (1, 11)),
        ('start: "a', "not closed", (1, 8)),
        ('start: "a" |\n "b"', "expected a rule", (2, 2)),
        ('start: "a" other', "rule 'other' is not defined", (1, 12)),
        ('start: "a"\nstart: "b"', "defined twice", (2, 1)),
        ('start: A\nA: "a" A?', "holds itself", (2, 8)),
        ("start: A\nA: <think>", "special token cannot be part of a terminal", (2, 4)),
        ('start: x\nx[lazy]: y\ny: "a"', "the rule 'y' cannot be part", (2, 10)),
        ("start: /a+/ & /aa/", "joins terminals", (1, 8)),
        ('start: "a"\n  | %json {"type": 3}', "in %json at #/type", (2, 5)),
        ('start: %json {"type": }', "not valid JSON", (1, 23)),
        ('start: %json {"x-guidance": {"whitespace_pattern": " "}}', "whitespace_pattern", (1, 8)),
        ('start: x y\nx[stop=";"]: /.*/\ny: ";a" | "b"', "write suffix=", (2, 1)),
        ('start: TEXT "."\nTEXT: /(?s:.+)/', "TEXT can never end", (2, 1)),
        ("start: <[9-1]>", "rising ranges", (1, 8)),
        ('root ::= "a"', "GBNF", (1, 6)),
        ('other: "a"', "no rule named 'start'", None),
    ],
)
def test_what_is_broken_or_left_out_is_refused_by_name_and_place(source, message, place):
    with pytest.raises(GrammarError, match=message) as caught:
        compile_grammar(source, "guidance")
    assert (caught.value.line, caught.value.column) == (place or (None, None))
