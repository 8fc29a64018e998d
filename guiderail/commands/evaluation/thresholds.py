"""Finds the confidence from which answers are right as often as the user wants."""

import math
from collections.abc import Iterable
from decimal import ROUND_FLOOR, Decimal
from itertools import count, groupby
from typing import NamedTuple

from guiderail.commands.evaluation.statistics import ERROR_RATE, binomial_cdf

# An assured threshold is sought where it keeps these percentages of the answers. The tries share the error rate.
_TRIES = (100, 90, 80, 65, 50, 35, 20, 10, 5, 2)
_ERROR_RATE_OF_A_TRY = ERROR_RATE / len(_TRIES)


class Cut(NamedTuple):
    """The answers whose confidence is at least a threshold. `coverage` is their share of all that have a confidence."""

    threshold: float
    kept: int
    right: int
    precision: float
    coverage: float


def cuts_of(answers: Iterable[tuple[float, bool]]) -> list[Cut]:
    """List every way to cut some answers, each a confidence and whether it is right, from the strictest on."""
    ranked = sorted(answers, reverse=True)
    cuts, kept, right = [], 0, 0
    for confidence, tied in groupby(ranked, key=lambda answer: answer[0]):
        marks = [is_right for _, is_right in tied]
        kept, right = kept + len(marks), right + sum(marks)
        threshold = _shortest_above(ranked[kept][0], confidence) if kept < len(ranked) else 0.0
        cuts.append(Cut(threshold, kept, right, right / kept, kept / len(ranked)))
    return cuts


def observed_cut(cuts: list[Cut], precision: float) -> Cut | None:
    """Find the cut that keeps most while it reaches a precision on these very answers. It flatters a small sample."""
    return next((cut for cut in reversed(cuts) if cut.precision >= precision), None)


def assured_cut(cuts: list[Cut], precision: float) -> Cut | None:
    """Find a cut that reaches a precision on new answers too. At most one sample in twenty gives one that does not."""
    for percent in _TRIES:
        cut = next(cut for cut in cuts if cut.kept * 100 >= cuts[-1].kept * percent)
        if binomial_cdf(cut.kept - cut.right, cut.kept, 1 - precision) <= _ERROR_RATE_OF_A_TRY:
            return cut
    return None


def fewest_to_assure(precision: float) -> int:
    """Count how many answers it takes to assure a precision, if all of them are right."""
    return math.ceil(math.log(_ERROR_RATE_OF_A_TRY, precision))


def _shortest_above(dropped: float, kept: float) -> float:
    """Round a threshold down as far as it still keeps the same answers, so that it can be typed as it is shown."""
    rounded = (float(Decimal(repr(kept)).scaleb(n).to_integral_value(ROUND_FLOOR).scaleb(-n)) for n in count(1))
    return next(threshold for threshold in rounded if threshold > dropped)
