"""Estimate a ratio and its interval from paired trials. docs/method.md has the reasons."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

FEWEST_PAIRS = 3
MOST_PAIRS = 60
# The interval is checked after every pair. With this significance level for each check, the chance
# that any of up to MOST_PAIRS intervals misses the true ratio is about 5%.
# tests/workbook/test_statistics.py simulates this.
ALPHA_PER_LOOK = 0.005
# A few pairs can agree closely by luck, so they are never credited with less spread than this.
LEAST_SPREAD = 0.03
EFFECT_FRACTION = 0.25  # an effect needs no more precision than this share of itself
LARGE_RATIO = 2.0  # an effect is precise enough once its whole interval lies beyond this ratio


@dataclass(frozen=True)
class Estimate:
    """A variant's time divided by the baseline's, with its 95% confidence interval.

    `low` and `high` are None if there are too few pairs of trials.
    """

    time_ratio: float
    low: float | None = None
    high: float | None = None
    spread: float = field(default=0.0, compare=False)  # of one pair's log ratio

    def verdict(self, precision: float) -> str:
        """Classify the time ratio as "slower", "faster", "equivalent" or "inconclusive".

        "equivalent" means that its confidence interval includes 1, and is within `precision` of 1.
        """
        if self.low is None or self.high is None:
            return "inconclusive"
        if self.low > 1:
            return "slower"
        if self.high < 1:
            return "faster"
        return "equivalent" if self.within(precision) else "inconclusive"

    def within(self, precision: float) -> bool:
        """Say whether the time ratio's whole confidence interval is within `precision` of 1."""
        if self.low is None or self.high is None:
            return False
        return 1 - precision <= self.low and self.high <= 1 + precision

    def outcome(self, threshold: float) -> str:
        """Say whether a slowdown was reproduced, by comparing the time ratio with `threshold`.

        Returns "reproduced" if the whole confidence interval is above the threshold, "not
        reproduced" if it is below, and otherwise "inconclusive".
        """
        if self.low is not None and self.low > threshold:
            return "reproduced"
        if self.high is not None and self.high < threshold:
            return "not reproduced"
        return "inconclusive"

    def half_width(self) -> float:
        """Return half the confidence interval's width, as a fraction of the time ratio."""
        if self.low is None or self.high is None:
            return math.inf
        return math.log(self.high / self.low) / 2

    def wanted_half_width(self, precision: float) -> float:
        """Return the confidence interval's half-width at which measuring can stop.

        That is `precision` for a small difference in time. A larger one allows a wider interval.
        """
        effect = abs(math.log(self.time_ratio))
        return max(precision, EFFECT_FRACTION * effect, effect - math.log(LARGE_RATIO))

    def precise(self, precision: float) -> bool:
        """Say whether the confidence interval is narrow enough, given the size of the effect."""
        return self.half_width() <= self.wanted_half_width(precision)


def estimate(
    baseline_seconds: Sequence[float], candidate_seconds: Sequence[float], candidates: int = 1
) -> Estimate:
    """Estimate the candidate's time over the baseline's, by the Hodges-Lehmann method.

    The confidence interval stays valid whenever measuring stops. Pass one time for each trial, for
    equal work. Steps in one process are not independent, so step times would make the interval too
    narrow.
    """
    pairs = zip(baseline_seconds, candidate_seconds, strict=True)
    logs = np.array([math.log(candidate / baseline) for baseline, candidate in pairs])
    walsh = np.sort((logs[:, None] + logs)[np.triu_indices(len(logs))] / 2)
    ratio = math.exp(np.median(walsh))
    if len(logs) < FEWEST_PAIRS:
        return Estimate(ratio)
    spread = float(logs.std(ddof=1))
    if len(logs) < ranked_pairs(candidates):
        margin = _student_half_width(len(logs), spread, candidates)
        low, high = logs.mean() - margin, logs.mean() + margin
    else:
        trimmed = _critical_rank_sum(len(logs), ALPHA_PER_LOOK / candidates)
        low, high = walsh[trimmed], walsh[-1 - trimmed]
    return Estimate(ratio, math.exp(low), math.exp(high), spread)


def ranked_pairs(candidates: int = 1) -> int:
    """Return the fewest pairs of trials that give a Wilcoxon signed-rank confidence interval."""
    return math.ceil(math.log2(2 * candidates / ALPHA_PER_LOOK))


def pairs_needed(spread: float, half_width: float, candidates: int = 1) -> int:
    """Estimate how many pairs of trials narrow the confidence interval to `half_width`.

    `spread` is the standard deviation of one pair's log time ratio.
    """
    counts = range(FEWEST_PAIRS, 100 * MOST_PAIRS)
    place = bisect.bisect_left(
        counts, True, key=lambda pairs: _student_half_width(pairs, spread, candidates) <= half_width
    )
    return FEWEST_PAIRS + place


def _student_half_width(pairs: int, spread: float, candidates: int) -> float:
    """Return the half-width of Student's t interval for the mean log ratio."""
    from scipy.stats import t  # slow to import, and a quick run never needs it

    if pairs < ranked_pairs(candidates):
        spread = max(spread, LEAST_SPREAD)
    return t.isf(ALPHA_PER_LOOK / candidates / 2, pairs - 1) * spread / math.sqrt(pairs)


@cache
def _critical_rank_sum(pairs: int, alpha: float) -> int:
    """Return the largest signed-rank statistic that the exact two-sided test rejects."""
    from scipy.stats import wilcoxon

    def p_value(rank_sum: int) -> float:
        """Return the exact p-value of a signed-rank statistic."""
        # SciPy tests samples, not statistics, so make a sample that has this one.
        sample = []
        for rank in range(pairs, 0, -1):
            sample.append(rank if rank <= rank_sum else -rank)
            rank_sum -= max(sample[-1], 0)
        return wilcoxon(sample, method="exact").pvalue

    return bisect.bisect_right(range(pairs * (pairs + 1) // 4 + 1), alpha, key=p_value) - 1
