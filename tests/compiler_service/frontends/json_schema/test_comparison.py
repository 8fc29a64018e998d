import itertools
import operator
import re
from decimal import Decimal

import pytest

from compiler_service.frontends.json_schema.comparison import Comparison, within
from compiler_service.frontends.json_schema.shapes import Floor
from compiler_service.frontends.regex.lower import regex_dfa

SYNTAX = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?"
ALL_TEXTS = ("".join(chars) for size in range(6) for chars in itertools.product("-.0125", repeat=size))
NUMBERS = [text for text in ALL_TEXTS if re.fullmatch(SYNTAX, text)]


@pytest.mark.parametrize("bound", ["0", "1", "-1", "20", "-120", "0.01", "-0.2", "1.25", "10.10", "125"])
def test_a_comparison_agrees_with_decimal_arithmetic(bound):
    for sign, exclusive in itertools.product((1, -1), (False, True)):
        texts = within(regex_dfa(SYNTAX), [Comparison(Floor(Decimal(bound), exclusive), sign)])
        clears = operator.gt if exclusive else operator.ge
        expected = [text for text in NUMBERS if clears(sign * Decimal(text), Decimal(bound))]
        assert list(filter(texts.matches, NUMBERS)) == expected
