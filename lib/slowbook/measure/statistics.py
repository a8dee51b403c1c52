"""From paired trials to a ratio, an interval and a verdict. docs/method.md has the reasons."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

ALPHA = 0.05
LOOK_MULTIPLES = (1, 2, 4)
EFFECT_FRACTION = 0.1  # a large effect needs no more precision than this share of itself


@dataclass(frozen=True)
class Estimate:
    time_ratio: float
    low: float | None = None
    high: float | None = None

    def verdict(self, precision: float) -> str:
        if self.low is None or self.high is None:
            return "inconclusive"
        if self.low > 1:
            return "slower"
        if self.high < 1:
            return "faster"
        return "equivalent" if self.within(precision) else "inconclusive"

    def within(self, precision: float) -> bool:
        if self.low is None or self.high is None:
            return False
        return 1 - precision <= self.low and self.high <= 1 + precision

    def outcome(self, threshold: float) -> str:
        if self.low is not None and self.low > threshold:
            return "reproduced"
        if self.high is not None and self.high < threshold:
            return "not reproduced"
        return "inconclusive"

    def half_width(self) -> float:
        """Return half the interval's width, relative to the ratio."""
        if self.low is None or self.high is None:
            return math.inf
        return math.log(self.high / self.low) / 2

    def settled(self, precision: float, threshold: float | None = None) -> bool:
        if threshold is not None and self.outcome(threshold) == "inconclusive":
            return False
        enough = max(precision, EFFECT_FRACTION * abs(math.log(self.time_ratio)))
        return self.verdict(precision) != "inconclusive" and self.half_width() <= enough


def alpha_per_look(candidates: int) -> float:
    return ALPHA / len(LOOK_MULTIPLES) / candidates


def looks(candidates: int) -> list[int]:
    """Return the numbers of pairs at which a result may be read."""
    # The fewest pairs that all agreeing by chance is rare enough.
    first = math.ceil(math.log2(2 / alpha_per_look(candidates)))
    return [first * multiple for multiple in LOOK_MULTIPLES]


def estimate(
    baseline_seconds: Sequence[float], candidate_seconds: Sequence[float], candidates: int = 1
) -> Estimate:
    """Return the Hodges-Lehmann ratio, with its signed-rank interval if there are pairs enough.

    Pass one figure a trial, for equal work. Steps in one process are not independent, so
    step times would make the interval too narrow.
    """
    pairs = zip(baseline_seconds, candidate_seconds, strict=True)
    logs = np.array([math.log(candidate / baseline) for baseline, candidate in pairs])
    walsh = np.sort((logs[:, None] + logs)[np.triu_indices(len(logs))] / 2)
    ratio = math.exp(np.median(walsh))
    if len(logs) < looks(candidates)[0]:
        return Estimate(ratio)
    trimmed = _critical_rank_sum(len(logs), alpha_per_look(candidates))
    return Estimate(ratio, math.exp(walsh[trimmed]), math.exp(walsh[-1 - trimmed]))


@cache
def _critical_rank_sum(pairs: int, alpha: float) -> int:
    """Return the largest signed-rank statistic that the exact two-sided test rejects."""
    from scipy.stats import wilcoxon  # slow to import, and a quick run never needs it

    def p_value(rank_sum: int) -> float:
        # SciPy tests samples, not statistics, so make a sample that has this one.
        sample = []
        for rank in range(pairs, 0, -1):
            sample.append(rank if rank <= rank_sum else -rank)
            rank_sum -= max(sample[-1], 0)
        return wilcoxon(sample, method="exact").pvalue

    return bisect.bisect_right(range(pairs * (pairs + 1) // 4 + 1), alpha, key=p_value) - 1
