from collections import Counter

from decode_service.metrics.tally import Tally
from decode_service.metrics.versions import MAX_VERSIONS, VersionMetrics

CLEAN = {"closed_early": False, "closed_fields": [], "overruled_fields": None}
OTHERS = ("", "")


def use(metrics, *versions):
    tally = Tally()
    for version in versions:
        tally.versions[version].count_choice("stop", CLEAN, 0.3)
    metrics.add(tally.versions)


def replies(metrics):
    family = next(one for one in metrics.collect() if one.name == "guiderail_version_requests")
    counted = Counter()
    for sample in family.samples:
        counted[sample.labels["subject"], sample.labels["version"]] += sample.value
    return counted


def test_a_versions_first_closed_reply_starts_no_series():
    """Prometheus would miss it among the replies, but not among the closed ones, and find a share above 1."""

    def series():
        return [(sample.name, sample.labels) for family in metrics.collect() for sample in family.samples]

    metrics, tally = VersionMetrics(), Tally()
    use(metrics, ("a", 1))
    before = series()
    closed = {"closed_early": True, "closed_fields": ["/a"], "overruled_fields": [{"field": "/b"}]}
    tally.versions["a", 1].count_choice("length", closed, 0.3)
    metrics.add(tally.versions)
    assert series() == before and replies(metrics) == {("a", "1"): 2}


def test_neither_many_subjects_nor_many_versions_grow_the_series():
    metrics, sizes = VersionMetrics(), set()
    for start in range(0, 3_000, 500):
        use(metrics, *((f"subject-{number}", 1) for number in range(start, start + 500)))
        use(metrics, *(("one", number) for number in range(start, start + 500)))
        sizes.add(sum(len(family.samples) for family in metrics.collect()))
    assert len(replies(metrics)) == MAX_VERSIONS and sizes == {26 * MAX_VERSIONS}


def test_a_rollout_is_seen_among_more_busy_versions_than_have_series():
    metrics, busy = VersionMetrics(lambda: 0), [(f"subject-{number}", 1) for number in range(3 * MAX_VERSIONS)]
    for version in busy:
        use(metrics, version)
    for _ in range(5):
        for version in (("subject-0", 2), *busy):
            use(metrics, version)
    counted = replies(metrics)
    assert (counted.pop(("subject-0", "2")), counted.pop(OTHERS)) == (5, 5 * (2 * MAX_VERSIONS + 1))
    assert list(counted.values()) == [6] * (MAX_VERSIONS - 1)  # None of them was reset.


def test_a_version_gets_its_series_back_from_one_that_has_fallen_idle():
    now = [0]
    metrics, versions = VersionMetrics(lambda: now[0]), [("a", number) for number in range(MAX_VERSIONS + 1)]
    use(metrics, *versions)
    now[0] = 299
    use(metrics, versions[0])
    assert ("a", "0") not in replies(metrics)
    now[0] = 301
    use(metrics, versions[0], versions[1])
    assert [replies(metrics).get(("a", number)) for number in "012"] == [1, 2, None]
