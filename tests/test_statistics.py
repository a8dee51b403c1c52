import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import wilcoxon

from slowbook.measure.statistics import Estimate, alpha_per_look, estimate, looks

times = st.floats(0.001, 100)
pairs = st.lists(st.tuples(times, times), min_size=7, max_size=28)
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def test_first_look_grows_with_the_number_of_candidates():
    assert looks(1) == [7, 14, 28]
    assert [looks(candidates)[0] for candidates in (2, 3, 4)] == [8, 9, 9]


def test_no_interval_before_the_first_look():
    assert estimate([1] * 6, [2] * 6) == Estimate(pytest.approx(2), None, None)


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


@pytest.mark.parametrize("count", [7, 14, 28])
def test_interval_excludes_one_exactly_when_scipy_rejects(count):
    rng = np.random.default_rng(count)
    for _ in range(100):
        logs = rng.normal(0.6, 1, count)
        found = estimate([1] * count, np.exp(logs))
        rejected = wilcoxon(logs, method="exact").pvalue <= alpha_per_look(1)
        assert (found.low > 1 or found.high < 1) == rejected


def test_stopping_at_looks_keeps_false_alarms_under_five_percent():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(2000):
        candidate = np.exp(0.02 * rng.standard_t(3, 28))
        for count in looks(1):
            found = estimate([1] * count, candidate[:count])
            if found.settled(0.01):
                break
        alarms += found.verdict(0.01) in ("slower", "faster")
    assert 0 < alarms <= 100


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
