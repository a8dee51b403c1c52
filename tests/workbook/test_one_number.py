"""One thing has one number, and a cause is named only by a comparison that decided."""

import pytest

from slowbook import Arm, compare, sweep
from slowbook.book import repeats
from slowbook.explain.comparison import Comparison, Question
from support import made_up_experiment

SPENDING = """
from clock import spend
def build(device, cost=1, size=2):
    return [0], lambda batch: spend(0.01 * cost * size + 0.01)
"""
SHORT = {"steps": 4, "warmup": 1}


def experiment(name, ratio, kind="compare", second=None, reverse=False):
    made = made_up_experiment([1.0] * 5, [ratio] * 5)
    made.name, made.kind, made.sources = name, kind, {"w.py": SPENDING}
    made.arms = (Arm("w", "a"), Arm("w", "b", **second or {"cost": 2}))[:: -1 if reverse else 1]
    return made


@pytest.mark.parametrize(
    ("again", "disagree"),
    [
        (experiment("again", 13.8), True),
        (experiment("again", 13.8, "sweep", {"cost": 2, "size": 2}), True),
        (experiment("again", 3, reverse=True), True),
        (experiment("again", 1.95, reverse=True), False),
        (experiment("again", 2.1, "sweep"), False),
        (experiment("again", 13.8, second={"cost": 2, "size": 3}), False),
    ],
)
def test_the_same_arms_are_known_whatever_their_order_and_defaults(again, disagree):
    found = list(repeats.disagreements([experiment("first", 1.9), again]))
    assert [each["code"] for each in found] == ["measured_twice"] * disagree
    assert all("1.90× the time in “first”" in each["text"] for each in found)


def test_a_fix_is_the_same_trials_turned_over():
    noisy = made_up_experiment([1.0] * 5, [1.5, 1.6, 1.4, 1.55, 1.45])
    bug = Comparison(noisy, Question("bug", "reported", threshold=1.25))
    (there,), (back,) = bug.rows(), bug.as_fix().rows()
    assert (back["role"], back["candidate"], back["same_trials_as"]) == ("fix", "a", "made up")
    products = [back[a] * there[b] for a, b in [("time_ratio",) * 2, ("low", "high")]]
    assert products == pytest.approx([1, 1])


def test_a_run_gives_one_number_to_its_comparison_its_fix_and_its_sweep(open_run, fake_clock):
    run = open_run({"budget": 60}, work=SPENDING)
    run.predict(1.25, claim="it costs")
    cheap = Arm("work", "cheap")
    dear = cheap.but("dear", cost=2)
    asked = {"name": "cost", "role": "reported", **SHORT}
    compare(cheap, dear.but("dear", cost=3), **asked).as_fix()
    reported = compare(cheap, dear, **asked)  # the fix follows the newer trials
    swept = sweep(cheap, dear, over={"size": [1, 2, 4]}, trials=1, **SHORT)
    assert len(swept.experiment.arms) == 4 and "these are the trials of “cost”" in repr(swept)
    assert "1.50× at size = 1, 1.67× at size = 2 and 1.80× at size = 4" in swept.in_words()
    drawn = [each.get_text() for each in swept.plot().texts]
    assert drawn == swept.table().iloc[1::2, 3].tolist() == ["1.50×", "1.67×", "1.80×"]

    meanings = {"above": "It is the cost.", "below": "It is not."}
    assert run.decide("Is it the cost?", reported, **meanings) is True
    run.conclude(advice={"cheap": ("Be cheap.", "\n    cost = 1\n")})
    finding = run._state.run.finding()
    assert finding["fixes"][0]["time_ratio"] == pytest.approx(3 / 5)
    assert finding["why"].startswith("It is the cost.") and "1.67× the time (" in finding["why"]
    assert finding["headline"].startswith("Confirmed on") and finding["advice_code"] == "cost = 1"
    assert "measured_twice" not in {each["code"] for each in finding["caveats"]}


@pytest.mark.parametrize(
    ("ratios", "decided", "said"),
    [([1.0] * 5, False, "No."), ([1.0, 1.3, 0.9, 1.2, 1.1], None, "Not settled: Is it?")],
)
def test_a_cause_is_ruled_out_or_left_open(open_run, ratios, decided, said):
    run = open_run()
    test = Comparison(made_up_experiment([1.0] * 5, ratios), Question("q", "why", threshold=1.1))
    assert run.decide("Is it?", test, above="Yes.", below="No.") is decided
    assert run._state.answers["Is it?"][0].startswith(said)
