import hashlib
from contextlib import suppress
from random import Random

import pytest

from benchmarks import tickets
from compiler_service import compile_grammar
from guiderail_shared.masks.reach import ReachCache
from shared import Matcher, Snapshot, SnapshotError, Vocabulary
from tests.support.matching import BYTES, allowed


def test_a_snapshot_survives_its_stored_form_byte_for_byte(vocabulary):
    data = compile_grammar(tickets.schema(), vocabulary=vocabulary, key_order="any").to_bytes()
    assert Snapshot.from_bytes(data).to_bytes() == data


def test_warm_masks_replace_the_walk_and_give_the_same_mask(awkward, monkeypatch):
    warm = Snapshot.from_bytes(compile_grammar("[a-z ]+", "regex", vocabulary=awkward).to_bytes())
    expected = allowed(Matcher(compile_grammar("[a-z ]+", "regex"), Vocabulary(awkward.tokens, [0])))
    walked, find = [], ReachCache._find
    monkeypatch.setattr(ReachCache, "_find", lambda *arguments: walked.append(1) or find(*arguments))
    assert allowed(Matcher(warm, Vocabulary(awkward.tokens, [0]))) == expected
    assert not walked
    assert allowed(Matcher(warm, BYTES)) == set(b"abcdefghijklmnopqrstuvwxyz ")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a snapshot"),
        (lambda data: data[:-1], "checksum"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[:4] + b"\x63" + data[5:], "format version"),
    ],
)
def test_damage_is_named(damage, message):
    with pytest.raises(SnapshotError, match=message):
        Snapshot.from_bytes(damage(compile_grammar(True).to_bytes()))


def test_a_changed_snapshot_with_a_right_checksum_is_refused_or_safe_to_run():
    schema = {"properties": {"a": {"maxLength": 3}}, "items": {"type": "null"}, "minItems": 2, "minimum": 1}
    data, random, refused = compile_grammar(schema, vocabulary=BYTES, whitespace="compact").to_bytes(), Random(0), 0
    for _ in range(1500):
        payload = bytearray(data[40:])
        payload[random.randrange(len(payload))] = random.choice([0, 1, 0x7F, 0x80, 0xFF, random.randrange(256)])
        try:
            matcher = Matcher(Snapshot.from_bytes(data[:8] + hashlib.sha256(payload).digest() + payload), BYTES)
        except SnapshotError:
            refused += 1
            continue
        with suppress(ValueError):
            for byte in b'{"a":"xy","b":[1]}':
                matcher.mask()
                matcher.accept(byte)
    assert refused > 500


def test_only_a_snapshot_that_the_first_release_would_misread_has_a_later_version():
    schemas = {"multipleOf": 12}, {"multipleOf": 65536}, {"uniqueItems": True}
    assert [compile_grammar(schema).to_bytes()[4] for schema in schemas] == [1, 2, 2]
