import pytest

from slowbook.explain import finding, wording
from slowbook.explain.comparison import Comparison, Question
from slowbook.records.machine import Hardware
from slowbook.store import blank_finding
from support import made_up_experiment

NOISE = [1.001, 0.999, 1.002, 0.998, 1.0005, 0.9995, 1.0015, 0.9985, 1.0]


def compared(ratio, role="user", noise=NOISE, threshold=None, **changes):
    experiment = made_up_experiment([1.0] * len(noise), [ratio * n for n in noise], **changes)
    return Comparison(experiment, Question(role, role, f"the {role} model", threshold=threshold))


def codes(comparison):
    return [caveat["code"] for caveat in comparison.caveats()]


def headline(*results):
    rows = [row for result in results for row in result.rows()]
    device = {"type": "cpu", "name": "Chip"}
    found = {"comparisons": rows, "outcome": finding.outcome(rows, 1.25), "device": device}
    return finding.headline(blank_finding("n", {}) | found, fell_back=True)


def test_a_clean_comparison_has_no_caveats():
    comparison = compared(1.5)
    assert comparison.frame.verdict[0] == "slower" and codes(comparison) == []


def test_different_batch_sizes_are_compared_per_sample():
    row = compared(2.0, size=4.0).frame.iloc[0]
    assert (row.unit, row.time_ratio) == ("sample", pytest.approx(0.5))


def test_a_second_reading_asks_for_no_more_pairs():
    decided = compared(1.0, "reported", NOISE[:4], threshold=1.25)
    assert codes(decided) == codes(decided.per("pixel")) == []


def test_a_tiny_real_difference_is_called_negligible():
    assert "negligibly slower" in repr(compared(1.005))


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("no_interval", {"noise": NOISE[:2]}),
        ("inconclusive", {"threshold": 1.5}),
        ("drift", {"noise": [1 + n / 100 for n in range(9)]}),
        ("short_trials", {"steps": 10}),
        ("batch_sizes", {"size": 2.0}),
        ("thread_counts", {"threads": 8}),
        ("page_faults", {"page_faults": 10**7, "system_seconds": 20.0}),
        ("throttled", {"sensors": {"throttled": ["heat"]}}),
        ("totals_disagree", {"noise": [1.0, 1.0, 6.0] * 6}),
        ("totals_disagree", {"noise": [*NOISE * 2][:17] + [9.0]}),
    ],
)
def test_each_caveat_has_its_trigger(code, changes):
    assert codes(compared(1.5, **changes)) == [code]


def test_page_faults_that_a_fix_saves_are_no_caveat():
    comparison = compared(0.5, "fix")
    for trial in comparison._baseline:
        trial.windows[0] = trial.windows[0]._replace(page_faults=10**7, system_seconds=43.0)
    assert codes(comparison) == []


def test_system_time_with_few_faults_is_not_blamed_on_them():
    assert codes(compared(1.5, page_faults=90, system_seconds=40.0)) == []


def test_unfinished_warm_up_is_noted():
    comparison = compared(1.5)
    for trial in comparison._candidates[0]:
        trial.windows[0].step_seconds[:20] = [2.0] * 20
    assert codes(comparison) == ["warm_up"]


def test_a_busy_machine_is_noted():
    comparison = compared(1.5)
    comparison.experiment.others_share = 0.5
    assert codes(comparison) == ["busy_machine"]


def test_the_outcome_belongs_to_the_reported_comparison_alone():
    text = headline(compared(1.0, "reported"), compared(9.0, "analogue"))
    assert text.startswith("Not reproduced on Chip (CPU; no GPU was found)")
    assert ". " not in text and "9.00×" not in text
    assert headline(compared(9.0, "analogue")).startswith("Not run")


@pytest.mark.parametrize(("ratio", "said"), [(1.02, "stayed under"), (1.62, "appears")])
def test_a_related_case_appears_only_past_the_reports_threshold(ratio, said):
    (row,) = compared(ratio, "analogue").rows()
    assert row["verdict"] == "slower" and said in wording.related(row, {"threshold": 1.25})


def test_page_faults_that_hide_a_difference_in_the_baseline_are_noted():
    comparison = compared(1.9)
    for trial in comparison._baseline:
        trial.windows[0] = trial.windows[0]._replace(page_faults=10**7, system_seconds=43.0)
    (caveat,) = comparison.caveats()
    assert "“a” has 200,000 page faults, and one of “b” has 0," in caveat["text"]


@pytest.mark.parametrize("ratio, expected", [(0.945, []), (0.955, ["inconclusive"])])
def test_a_confirmed_fix_is_not_also_called_undecided(ratio, expected):
    comparison = compared(ratio, "fix", noise=[0.98, 1.02] * 6, threshold=0.95)
    assert comparison.gate == "undecided"
    assert codes(comparison) == expected


@pytest.mark.parametrize("other", [{}, {"page_faults": 10**7, "system_seconds": 43.0}])
def test_page_faults_are_not_compared_if_a_validation_hides_those_of_the_steps(other):
    comparison = compared(1.9, **other)
    for trial in comparison._baseline:
        trial.windows[0] = trial.windows[0]._replace(page_faults=10**7, system_seconds=43.0)
        trial.windows[0].signals[3] = {"validation_seconds": 60.0}
    assert codes(comparison) == []


@pytest.mark.parametrize(
    ("built", "expected"),
    [(["sm_80", "sm_89", "compute_89"], ["compiles_kernels"]), (["sm_80", "sm_90"], [])],
)
def test_a_build_with_no_kernels_for_the_card_is_noted(built, expected):
    card = Hardware("cpu", "H100", capability=[9, 0], architectures=built)
    assert codes(compared(1.5, device=card)) == expected


def test_only_a_confirmed_gain_is_a_fix():
    assert [fix["change"] for fix in finding.fixes([compared(0.5, "fix")])] == ["b"]
    unconfirmed = [compared(1.0, "fix"), compared(0.5, "fix", NOISE[:2]), compared(0.995, "fix")]
    assert finding.fixes(unconfirmed) == []


@pytest.mark.parametrize(
    ("ratio", "said"),
    [
        (1.25, "was slower, but perhaps by less than the 1.25× that we set"),
        (1.1, "was slower, but by less than the 1.25× that we set"),
        (0.85, "was faster, at 0.85× the time"),
    ],
)
def test_a_result_short_of_the_threshold_says_what_is_known(ratio, said):
    assert said in headline(compared(ratio, "reported", threshold=1.25))


def test_only_a_confirmed_fix_is_advised():
    def advice(result):
        return finding.advice({"b": "Do b."}, finding.fixes([result]))[0]

    assert advice(compared(0.5, "fix")) == "Do b."
    assert "Do b." not in advice(compared(0.5, "fix", NOISE[:1]))
    assert "Do b." not in advice(compared(1.2, "fix"))


def test_a_bound_near_one_keeps_its_digits():
    row = {"time_ratio": 1.02, "low": 1.002, "high": 1.04}
    assert wording.ratio_with_interval(row) == "1.020× (1.002 to 1.040)"
