import pickle
from random import Random

import pytest
from prometheus_client import Histogram

from decode_service.metrics.prometheus import Metrics
from decode_service.metrics.tally import BOUNDS, Tally


def figures(families, name):
    samples = (sample for family in families if family.name == name for sample in family.samples)
    return {(one.name, *one.labels.values()): None if "created" in one.name else one.value for one in samples}


def test_tallies_add_up_to_the_histogram_that_the_library_would_have():
    name, random = "guiderail_time_to_first_token_seconds", Random(0)
    metrics, tallies, oracle = (
        Metrics(),
        [Tally(), Tally()],
        Histogram(name, "", ["mode"], registry=None, buckets=BOUNDS),
    )
    for _ in range(5):
        for seconds in (*BOUNDS[:-1], *(10 ** random.uniform(-4, 3) for _ in range(50))):
            mode = random.choice(["plain", "strict"])
            random.choice(tallies).first_token[mode].observe(seconds)
            oracle.labels(mode).observe(seconds)
        for tally in tallies:
            metrics.count_requests(pickle.loads(pickle.dumps(tally.take())))
    assert figures(metrics.registry.collect(), name) == pytest.approx(figures(oracle.collect(), name))
