"""The intervals, tests and thresholds, against exact arithmetic, their definitions, and seeded simulation."""

import random
from fractions import Fraction
from itertools import combinations, product
from math import comb

import pytest

from guiderail.commands.evaluation import statistics
from guiderail.commands.evaluation.thresholds import assured_cut, cuts_of, fewest_to_assure, observed_cut


def chance(counts, n, p):
    return float(sum(comb(n, k) * Fraction(p) ** k * (1 - Fraction(p)) ** (n - k) for k in counts))


@pytest.mark.parametrize(("n", "p"), [(1, 0.5), (30, 0.03125), (30, 0.75), (400, 0.5)])
def test_the_binomial_distribution_is_that_of_exact_arithmetic(n, p):
    for k in {0, 1, n // 3, n // 2, n - 1, n}:
        assert statistics.binomial_cdf(k, n, p) == pytest.approx(chance(range(k + 1), n, p), rel=1e-9, abs=0)


def test_each_end_of_an_interval_leaves_the_count_its_stated_chance():
    low, high = statistics.share_interval(7, 20)
    assert [chance(range(7, 21), 20, low), chance(range(8), 20, high)] == pytest.approx([0.025] * 2)
    assert statistics.share_interval(0, 10) == pytest.approx((0, 1 - 0.025**0.1))
    assert statistics.share_interval(10, 10) == pytest.approx((0.025**0.1, 1))
    assert statistics.share_interval(500_000, 10**6) == pytest.approx((0.49902, 0.50098), abs=1e-5)


def test_a_p_value_is_the_share_of_coin_tosses_that_are_as_uneven():
    for gained, lost in product(range(6), repeat=2):
        sums = [abs(sum(signs)) for signs in product((1, -1), repeat=gained + lost)]
        assert statistics.mcnemar(gained, lost) == pytest.approx(sum(n >= abs(gained - lost) for n in sums) / len(sums))


def test_holms_adjustment_is_the_closure_of_bonferronis():
    p_values = [0.04, 0.001, 0.7, 0.012, 0.011, 0.7]
    sets = [chosen for size in range(1, 7) for chosen in combinations(range(6), size)]
    closed = [max(min(len(one) * min(p_values[i] for i in one), 1) for one in sets if own in one) for own in range(6)]
    assert statistics.holm(p_values) == pytest.approx(closed)


@pytest.mark.parametrize("tests", [1, 3, 13])
def test_the_fewest_changes_are_the_first_to_show(tests):
    fewest = statistics.fewest_changes(tests, 0.05)
    assert statistics.mcnemar(0, fewest) * tests <= 0.05 < statistics.mcnemar(0, fewest - 1) * tests


def test_equal_versions_raise_false_alarms_no_more_often_than_stated():
    rng, corrected, bare = random.Random(0), 0, 0
    for _ in range(2000):
        changed = [rng.randint(20, 200) for _ in range(10)]
        p_values = [statistics.mcnemar(up := rng.getrandbits(n).bit_count(), n - up) for n in changed]
        corrected, bare = corrected + (min(statistics.holm(p_values)) <= 0.05), bare + (min(p_values) <= 0.05)
    assert 0.02 < corrected / 2000 <= 0.05 and bare / 2000 > 0.25


@pytest.mark.parametrize(("count", "up", "down"), [(20, 0.1, 0.1), (60, 0.02, 0.2), (100, 0.01, 0.03), (100, 0.3, 0.2)])
def test_the_interval_of_a_difference_holds_the_truth_as_often_as_stated(count, up, down):
    held = 0
    for gained in range(count + 1):
        for lost in range(count - gained + 1):
            low, high = statistics.difference_interval(gained, lost, count)
            ways = comb(count, gained) * comb(count - gained, lost)
            held += (
                (low <= up - down <= high) * ways * up**gained * down**lost * (1 - up - down) ** (count - gained - lost)
            )
    assert 0.945 < held < 0.995


def test_a_threshold_is_short_and_keeps_just_the_answers_that_it_counts():
    answers = [(1.0, True), (0.99973, True), (0.99971, False), (0.57, True), (0.57, False), (0.1234, False), (0, False)]
    cuts = cuts_of(answers)
    assert [cut.threshold for cut in cuts] == [1, 0.99973, 0.9, 0.5, 0.1, 0]
    for cut in cuts:
        kept = [is_right for confidence, is_right in answers if confidence >= cut.threshold]
        assert (cut.kept, cut.right) == (len(kept), sum(kept))
    assert observed_cut(cuts, 0.6).kept == 5 and assured_cut(cuts, 0.6) is None
    fewest = fewest_to_assure(0.95)
    assert [bool(assured_cut(cuts_of([(1, True)] * count), 0.95)) for count in (fewest - 1, fewest)] == [False, True]


def test_an_assured_threshold_holds_on_new_answers_and_an_observed_one_often_does_not():
    """An answer is right as often as its uniform confidence says, so the true precision from `t` is `(1 + t) / 2`."""
    rng, assured, observed = random.Random(0), [], []
    for _ in range(150):
        cuts = cuts_of((confidence := rng.random(), rng.random() < confidence) for _ in range(400))
        assured.append(assured_cut(cuts, 0.8))
        observed.append(observed_cut(cuts, 0.8))
    short = [sum(bool(cut) and (1 + cut.threshold) / 2 < 0.8 for cut in found) / 150 for found in (assured, observed)]
    assert short[0] <= 0.05 and short[1] > 0.3 and sum(map(bool, assured)) > 50
