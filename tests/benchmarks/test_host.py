"""The host benchmark's stand-in: it follows its script, and only where prompts, page tables and masks let it."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.host.script import Script, advance, choose

VOCABULARY = [b"", b"a", b"b", b"c", b"ab", b"abc", b"bc"]
STOP, A, B, C, AB, ABC, BC = range(7)


def wanted_after(tokens, allowed=None, table=None):
    """Run the tokens as one pass, with its rows in reverse, and choose the next."""
    script = Script.of([[A, B], [C]], [[ABC, A], [B]], VOCABULARY, STOP)
    rows = np.arange(len(tokens), dtype=np.int32)
    arrays = np.array(tokens[::-1], np.int32), rows[::-1], rows[::-1], rows if table is None else np.int32(table)
    places = advance(script, np.zeros((8, 2), np.int64), *arrays, 0 * rows)
    masks = np.array([[sum(1 << token for token in allowed or ())]], np.int32)
    return choose(script, places[:1], masks, np.array([[0 if allowed else -1]], np.int32))[0, 0]


def test_each_prompt_gets_its_reply_in_any_spelling():
    contexts = [C], [C, B], [A, B], [A, B, ABC], [A, B, A], [A, B, A, BC], [A, B, ABC, A]
    assert [*map(wanted_after, contexts)] == [B, STOP, ABC, A, BC, A, STOP]


def test_a_wrong_prompt_token_or_page_table_loses_the_reply():
    assert [wanted_after([B, B]), wanted_after([A, B, C]), wanted_after([A, B], table=[5, 1])] == [STOP] * 3


def test_under_a_mask_it_writes_the_longest_start_that_is_allowed():
    assert [wanted_after([A, B], allowed) for allowed in ({A, AB, C}, {A, C}, {C, BC})] == [AB, A, C]


@pytest.mark.slow
def test_the_service_writes_right_replies_on_the_stand_in_under_every_load():
    sizes = "--requests", "8", "--warming", "8", "--rounds", "1"
    run = subprocess.run([sys.executable, "-m", "benchmarks.host", *sizes], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "All 80 replies were the right ones" in run.stdout
