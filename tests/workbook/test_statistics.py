import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import wilcoxon

from slowbook.measure.statistics import (
    ALPHA_PER_LOOK,
    FEWEST_PAIRS,
    MOST_PAIRS,
    Estimate,
    estimate,
    ranked_pairs,
)

times = st.floats(0.001, 100)
pairs = st.lists(st.tuples(times, times), min_size=3, max_size=28)
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def test_two_pairs_give_no_interval_and_three_do():
    assert estimate([1] * 2, [2] * 2) == Estimate(pytest.approx(2), None, None)
    assert 1 < estimate([1] * 3, [2] * 3).low < 2


def test_a_few_pairs_that_agree_by_luck_prove_no_small_difference():
    for count in range(FEWEST_PAIRS, ranked_pairs()):
        assert estimate([1] * count, [1.03] * count).verdict(0.01) == "inconclusive"


@pytest.mark.parametrize("count", [3, 6, 20])
def test_more_candidates_widen_the_interval(count):
    candidate = np.exp(np.random.default_rng(0).normal(0, 0.1, count))
    one, four = (estimate([1] * count, candidate, candidates) for candidates in (1, 4))
    assert four.low < one.low and one.high < four.high


def test_a_lost_trial_raises():
    with pytest.raises(ValueError):
        estimate([1] * 7, [1] * 8)


@seeded
@given(pairs, st.floats(0.1, 10))
def test_swapping_arms_inverts_and_scaling_scales(pairs, factor):
    first, second = zip(*pairs, strict=True)
    forward, backward = estimate(first, second), estimate(second, first)
    assert forward.low <= forward.time_ratio <= forward.high
    assert backward.low == pytest.approx(1 / forward.high)
    scaled = estimate(first, [factor * seconds for seconds in second])
    assert scaled.high == pytest.approx(factor * forward.high)


@pytest.mark.parametrize("count", [9, 14, 28, 60])
def test_interval_excludes_one_exactly_when_scipy_rejects(count):
    rng = np.random.default_rng(count)
    for _ in range(100):
        logs = rng.normal(0.6, 1, count)
        found = estimate([1] * count, np.exp(logs))
        rejected = wilcoxon(logs, method="exact").pvalue <= ALPHA_PER_LOOK
        assert (found.low > 1 or found.high < 1) == rejected


@pytest.mark.parametrize("spread", [0.01, 0.2])
@pytest.mark.parametrize("freedom", [3, 1000], ids=["heavy tails", "normal"])
def test_reading_after_every_pair_misses_the_truth_in_about_one_run_in_twenty(spread, freedom):
    """No stopping rule can do worse than one that stops at the first miss."""
    rng, runs = np.random.default_rng(0), 400
    misses = 0
    for _ in range(runs):
        candidate = np.exp(spread * rng.standard_t(freedom, MOST_PAIRS))
        readings = (estimate([1] * n, candidate[:n]) for n in range(FEWEST_PAIRS, MOST_PAIRS + 1))
        misses += any(not found.low <= 1 <= found.high for found in readings)
    assert 0 < misses <= 0.07 * runs


@pytest.mark.parametrize(
    ("low", "high", "verdict", "outcome"),
    [
        (1.3, 1.5, "slower", "reproduced"),
        (1.1, 1.5, "slower", "inconclusive"),
        (0.8, 0.9, "faster", "not reproduced"),
        (0.995, 1.005, "equivalent", "not reproduced"),
        (0.9, 1.1, "inconclusive", "not reproduced"),
        (None, None, "inconclusive", "inconclusive"),
    ],
)
def test_verdicts_and_outcomes(low, high, verdict, outcome):
    found = Estimate(1.0, low, high)
    assert (found.verdict(0.01), found.outcome(1.25)) == (verdict, outcome)
