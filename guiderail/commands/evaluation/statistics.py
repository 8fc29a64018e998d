"""Intervals and tests for counts of right and wrong answers. Rows are taken to be independent of each other."""

import math
from collections.abc import Sequence

ERROR_RATE = 0.05  # Of every interval.
_Z = 1.959964  # The normal quantile for that rate, two-sided.


def binomial_cdf(k: int, n: int, p: float) -> float:
    """Return the chance of at most `k` successes in `n` trials, for 0 < `p` < 1."""
    if not 0 <= k < n:
        return float(k >= n)
    if k > n * p:
        return 1 - binomial_cdf(n - k - 1, n, 1 - p)
    log_ways = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
    term, total = math.exp(log_ways + k * math.log(p) + (n - k) * math.log1p(-p)), 0.0
    while term > total * 1e-16:  # Below the mean the terms only shrink, so few of them count.
        total += term
        term *= k * (1 - p) / ((n - k + 1) * p)
        k -= 1
    return total


def lower_bound(right: int, count: int, error_rate: float) -> float:
    """Return Clopper and Pearson's exact lower bound on a share."""
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if binomial_cdf(count - right, count, 1 - middle) < error_rate else (low, middle)
    return low


def share_interval(right: int, count: int) -> tuple[float, float]:
    """Return the exact 95% interval of a share."""
    return lower_bound(right, count, ERROR_RATE / 2), 1 - lower_bound(count - right, count, ERROR_RATE / 2)


def difference_interval(gained: int, lost: int, count: int) -> tuple[float, float]:
    """Return Bonett and Price's 95% interval for the difference of two shares of the same rows."""
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    reach = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(up - down - reach, -1), min(up - down + reach, 1)


def mcnemar(gained: int, lost: int) -> float:
    """Return the p-value of McNemar's exact test: the chance that a coin splits the changed rows so unevenly."""
    return min(2 * binomial_cdf(min(gained, lost), gained + lost, 0.5), 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values by Holm's method, which bounds the chance of any false alarm however the tests are related."""
    adjusted, highest = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = highest = max(highest, min(p_values[index] * (len(p_values) - rank), 1))
    return adjusted


def fewest_changes(tests: int, alpha: float) -> int:
    """Count how many rows must change, all one way, before one of so many tests can call it more than noise."""
    return math.ceil(math.log2(2 * tests / alpha))
