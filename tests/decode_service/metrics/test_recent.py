from decode_service.metrics.recent import RecentCounts, RecentSamples


def test_figures_cover_the_last_five_minutes_only():
    now = [0]
    counts, samples = RecentCounts(lambda: now[0]), RecentSamples(lambda: now[0])
    counts.add({"miss": 3})
    for _ in range(10):
        samples.add(500)
    now[0] = 200
    counts.add({"hit": 1})
    for value in range(1, 101):
        samples.add(value)
    figures = []
    for now[0] in (299, 301, 501):
        figures.append((counts.share("hit", "hit", "miss"), samples.p95()))
    assert figures == [(0.25, 500), (1, 95), (0, 0)]
