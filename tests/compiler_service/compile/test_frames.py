"""A custom tool's grammar, read inside a JSON string, has the same language as it has alone."""

import json
import random

import pytest

from compiler_service import compile_grammar
from compiler_service.compile.frames import join_frame
from guiderail_shared.grammar.frame import Frame, Reads, Step
from tests.support.matching import BYTES, accepts, walk

QUOTED = Frame(steps=(Step(0, Reads.QUOTED, "part", 1), Step(1, Reads.TEXT, '"', 2)), finals=(2,))
KEYS = {"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "string", "maxLength": 2}, "type": "object"}


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        ('start: ("+" /.{0,4}/ "\\n")+', '+"a"\\\n+\n', "+a"),
        ('start: text "!"\ntext[lazy]: /(.|\\n)*"/', 'a\n"!', 'a""!'),
        ("start: /[^;]{2,300}/", '"\n' * 150, '"\n' * 150 + "a"),
        (f"start: %json {json.dumps(KEYS)}", '{"a":1,"b":"\\n\\""}', '{"b":"","b":""}'),
        (f"start: %json {json.dumps(KEYS)}", '{"b":"ab"}', '{"a":"ab"}'),
        ('start: %json {"type": "integer", "multipleOf": 65536}', "131072", "131073"),
    ],
)
def test_a_quoted_grammar_keeps_its_language(grammar, right, wrong):
    plain, choices = compile_grammar(grammar, "guidance"), random.Random(0)
    quoted = join_frame(QUOTED, {"part": plain})
    assert accepts(quoted, json.dumps(right)[1:]) and not accepts(quoted, json.dumps(wrong)[1:])
    texts = [text for _ in range(5) if (text := walk(quoted, BYTES, choices))]
    assert texts and all(accepts(plain, json.loads(f'"{text}')) for text in texts)
