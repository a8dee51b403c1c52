"""How a run's time is spent. Trials are made up, and their cost moves a fake clock."""

import numpy as np
import pytest

from slowbook import Arm, BadInput, compare, fit
from slowbook.measure import bench, rounds
from support import COUNTING, made_up_trial


class Machine:
    """An arm's setting `cost` is its step in seconds, and `size` multiplies that."""

    now, startup_seconds, first_step_seconds, noise = 0.0, 0.1, 0.0, 0.02

    def __init__(self):
        self.rng, self.arms_run = np.random.default_rng(0), []

    def alone(self, this, arm, warmup, timed, then=None):
        step = arm.settings["cost"] * arm.settings.get("size", 1) ** 2
        step *= self.rng.lognormal(0, self.noise)
        trial = made_up_trial(arm.label, this.number, step, min(timed.steps, 200))
        trial.facts = self.facts
        trial.startup_seconds = self.startup_seconds
        trial.warmup = made_up_trial("", 0, step + self.first_step_seconds, 1).windows[0]
        self.now += trial.fixed_seconds + trial.seconds
        self.arms_run.append(arm.label)
        this.keep(trial)
        return trial


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(rounds.Round, "alone", lambda *given: machine.alone(*given))
    monkeypatch.setattr(rounds.Round, "interleaved", rounds.Round.sequential)
    # The order of the arms decides which gets which draw of the noise, and it is not seeded.
    monkeypatch.setattr(rounds, "shuffled", list)
    monkeypatch.setattr(bench.Bench, "_store", lambda *given: None)
    return machine


@pytest.fixture
def start(open_run, machine):
    def start_(budget=None):
        run = open_run({"budget": budget}, work=COUNTING)
        run._state.bench.clock, machine.facts = lambda: machine.now, run._state.facts
        run.predict(1.25, claim="slow", ratio=None, device="a chip", url="")
        return run

    return start_


def arms(*ratios):
    return [Arm("work", f"arm {n}", cost=0.001 * r) for n, r in enumerate((1, *ratios))]


def test_with_no_budget_a_slow_machine_is_given_the_time_that_the_answer_needs(start, machine):
    run, machine.startup_seconds, machine.noise = start(), 10.0, 0.04
    row = compare(*arms(1.4), role="reported").frame.iloc[0]
    assert row.low > 1.25 and run.budget < machine.now <= run.ceiling


def test_a_question_with_no_answer_stops_at_the_ceiling(start, machine):
    run, machine.startup_seconds = start(), 5.0
    result = compare(*arms(1.25), role="reported")
    assert 0.9 * run.ceiling < machine.now <= run.ceiling and "undecided" in repr(result)


@pytest.mark.parametrize(("context", "first_step"), [(0.5, 0), (0.5, 2), (2, 0), (2, 2)])
def test_a_budget_is_a_cap_whatever_a_trial_costs(start, machine, context, first_step):
    start(budget=60)
    machine.startup_seconds, machine.first_step_seconds = context, first_step
    row = compare(*arms(1.25), role="reported").frame.iloc[0]
    assert 45 < machine.now <= 60 and row.pairs >= 5 and row.low


def test_starting_new_interpreters_leaves_a_small_budget_its_answer(start, machine, monkeypatch):
    start(budget=20)
    monkeypatch.setattr(bench.openings, "can_be_forked", lambda target: False)
    machine.startup_seconds = 6.0
    row = compare(*arms(1.8)).frame.iloc[0]
    assert row.verdict == "slower" and machine.now <= 20 + bench.MOST_SET_UP_SECONDS


def test_a_cost_that_the_calibration_did_not_show_is_learnt(start, machine, monkeypatch):
    start(budget=100)
    alone = machine.alone

    def slower_after_the_calibration(this, *given):
        machine.now += 4 * (this.number > 0)
        return alone(this, *given)

    monkeypatch.setattr(machine, "alone", slower_after_the_calibration)
    assert compare(*arms(1.25), role="reported").frame.pairs[0] >= 7 and machine.now <= 100


def test_a_share_leaves_time_for_the_comparisons_that_follow(start, machine):
    run, machine.startup_seconds = start(budget=100), 2.0
    compare(*arms(1.25), role="reported", share=0.5)
    assert machine.now <= 50
    assert compare(*arms(0.3), role="fix").frame.verdict[0] == "faster"
    assert run.time_for("a small sweep", *arms()) and not run._state.not_run
    assert not run.time_for("a large sweep", *arms(), points=100) and run._state.not_run


def test_the_best_fix_is_not_kept_waiting_by_one_that_does_nothing(start):
    start()
    frame = compare(*arms(1.0, 0.2), role="fix").frame
    assert frame.verdict.tolist() == ["inconclusive", "faster"] and frame.pairs[0] == 5


def test_a_large_difference_is_settled_in_four_pairs_through_ordinary_noise(start, machine):
    start()
    machine.noise = 0.05
    found = [compare(*arms(4), name="again").frame.iloc[0] for _ in range(20)]
    assert all(row.pairs <= 4 and row.verdict == "slower" for row in found)


@pytest.mark.parametrize("cost", [1e-6, 1e-7, 1e-9])
def test_a_size_is_fitted_on_the_baseline_alone(start, machine, cost):
    start()
    baseline = Arm("work", "baseline", cost=cost, size=128)
    size = fit(baseline, "size", seconds=(0.001, 0.002), limits=(8, 4096))
    assert 0.001 <= cost * size**2 <= 0.002 and set(machine.arms_run) == {"baseline"}
    assert baseline.settings["size"] == 128


def test_a_size_stays_within_its_limits_and_needs_a_first_guess(start):
    start()
    assert fit(Arm("work", cost=1e-9, size=16), "size", seconds=(1, 2), limits=(8, 64)) == 64
    with pytest.raises(BadInput, match="first guess"):
        fit(Arm("work", cost=1), "size", seconds=(1, 2), limits=(8, 64))
