"""A few seeded rounds of the kill run, in which each kind of process dies once, and a moment of the soak."""

import asyncio
from pathlib import Path

import pytest

from benchmarks import kills, soak
from benchmarks.cluster import cluster
from tests.support.databases import provided

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # A decoder starts twice.


@pytest.fixture(scope="module")
def parts(tiny_model):
    with cluster(tiny_model, 1, Path(provided("TEST_POSTGRES_BIN")), "--kv-cache-memory-bytes", 500_000) as running:
        yield running


def test_no_kill_loses_a_version_or_lets_an_invalid_reply_out(parts):
    result = asyncio.run(kills.run(parts, rounds=4, seed=1))
    assert result["problems"] == []
    assert result["kills of postgresql"] == 1 and result["replies"] and result["versions acknowledged"]


def test_hang_ups_leak_no_slot(parts):
    result = asyncio.run(soak.run(parts, seconds=3, clients=4, pause=0.01, seed=0))
    assert [problem for problem in result["problems"] if "memory" not in problem] == []
    assert result["requests"]["hang-up"]
