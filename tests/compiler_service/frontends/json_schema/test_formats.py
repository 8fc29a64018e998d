"""Formats, judged by the standard library's parsers where it has one."""

import calendar
import ipaddress
import json
import re
import uuid
from datetime import date, datetime, time
from random import Random

import pytest

from benchmarks.judge import Judge
from benchmarks.walks import walk
from compiler_service import compile_grammar
from compiler_service.automata import dfa
from compiler_service.frontends.json_schema.formats import FORMATS, format_dfa
from tests.support.matching import accepts
from tests.support.schemas import DRAFTS

EXAMPLES = {
    "date": (["2024-02-29"], ["2023-02-29", "2024-1-01", "0000-01-01", "٢٠٢٤-01-01"]),
    "time": (["23:59:59Z", "00:00:00.125+05:30"], ["24:00:00Z", "12:00:00", "23:59:60Z", "12:00:00+24:00"]),
    "date-time": (["2024-02-29T23:59:59z"], ["2024-02-30T00:00:00Z", "2024-02-29 00:00:00Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT1M", "P2W"], ["P", "PT", "P1S", "P1W1D", "P1D2Y"]),
    "email": (["a.b+c@mail.example"], ["a", "a..b@mail.example", ".a@mail.example", "a@-b.example"]),
    "idn-email": (["a@mail.example"], ["a@", "é"]),
    "hostname": (["a-1.example", "a" * 63, "a." * 126 + "a"], ["-a", "a_b", "a" * 64, "a." * 127 + "a", "xn--X"]),
    "idn-hostname": (["a.example"], ["a..b", "a-"]),
    "ipv4": (["0.10.199.255"], ["1.2.3", "1.2.3.256", "01.2.3.4"]),
    "ipv6": (["::", "1::8", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"], ["1::2::3", "1:2:3:4:5:6:7", "12345::", "::1%eth0"]),
    "uri": (["https://u@[::1]:8/a%20b?c=d#e", "urn:a:b"], ["/a", "a:b c", "a:%2", "a:é"]),
    "uri-reference": (["../a?b", "#c", ""], ["a b", "\\a", "1a:b"]),
    "iri": (["https://é.example/猫"], ["/猫", "a:猫 "]),
    "iri-reference": (["/猫"], ["猫\\"]),
    "uri-template": (["/a/{b}{?c,d*}{e:3}"], ["{a", "{}", "a}"]),
    "uuid": (["0a1B2c3d-0000-4000-8000-0123456789ab"], ["0a1b2c3d000040008000-0123456789ab"]),
    "json-pointer": (["", "/a~0~1/"], ["a", "/~2"]),
    "relative-json-pointer": (["0#", "12/a"], ["", "01", "/a", "1#/a"]),
    "regex": ([r"^(a|[0-9]{1,3})+\.$"], ["(a", "*", "a{2,1}", "[z-a]"]),
}
PARSERS = {
    "date": date.fromisoformat,
    "time": lambda text: time.fromisoformat(text.upper()),
    "date-time": lambda text: datetime.fromisoformat(text.upper()),
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
    "regex": re.compile,
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_asserted_on_strings_only(name):
    snapshot, (good, bad) = compile_grammar({"$schema": DRAFTS[4], "format": name}), EXAMPLES[name]
    assert [value for value in (*good, *bad, 1) if accepts(snapshot, json.dumps(value))] == [*good, 1]
    assert bool(snapshot.warnings) == (name in ("idn-email", "idn-hostname", "regex"))


@pytest.mark.parametrize("name", [*PARSERS, "email", "hostname", "uri"])
def test_generated_strings_are_of_their_format(name):
    schema, random = {"type": "string", "format": name}, Random(0)
    snapshot, judge = compile_grammar(schema), Judge(schema)
    texts = list(filter(None, (walk(snapshot, random, steps=300) for _ in range(30))))
    assert len(texts) > 10
    for text in texts:
        assert judge.fault(text) is None
        assert PARSERS.get(name, str)(json.loads(text)) is not None


@pytest.mark.parametrize("name", FORMATS)
def test_no_string_is_generated_both_for_a_format_and_for_its_negation(name):
    assert not dfa.difference(format_dfa(name, False), format_dfa(name, True)).finals


def test_a_negated_format_leaves_out_valid_strings_that_are_never_generated():
    snapshot = compile_grammar({"not": {"format": "time"}})
    assert [text for text in ('"noon"', '"12:00:00Z"', '"23:59:60Z"', "1") if accepts(snapshot, text)] == ['"noon"']


def test_dates_follow_the_calendar():
    dates = format_dfa("date", False)
    assert all(dates.matches(f"{year:04}-02-29") == calendar.isleap(year) for year in range(1, 10_000))
    days = [(month, day) for month in range(14) for day in range(33) if dates.matches(f"2023-{month:02}-{day:02}")]
    assert days == [(month, day + 1) for month in range(1, 13) for day in range(calendar.monthrange(2023, month)[1])]


def test_a_format_meets_a_pattern_and_a_length():
    snapshot = compile_grammar({"format": "ipv4", "pattern": r"^10\.", "maxLength": 8})
    assert [text for text in ('"10.0.0.1"', '"11.0.0.1"', '"10.0.0.10"', '"10.a"') if accepts(snapshot, text)] == [
        '"10.0.0.1"'
    ]


def test_an_unknown_format_is_an_annotation_with_a_warning():
    snapshot = compile_grammar({"items": {"format": "colour"}})
    assert accepts(snapshot, '["anything"]')
    assert snapshot.warnings == ("format 'colour' is unknown, and is only an annotation (at #/items/format)",)
