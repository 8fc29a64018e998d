"""Seeds for property tests. `TEST_SEEDS=100:200 pytest` tries that range in place of the usual few."""

import os


def seeds(usual):
    chosen = os.environ.get("TEST_SEEDS")
    return range(*map(int, chosen.split(":"))) if chosen else range(usual)
