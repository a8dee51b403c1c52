import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slowbook.measure import planning
from slowbook.measure.progress import Progress
from slowbook.records.machine import Hardware, Usage
from support import made_up_trial


def calibrations(step_seconds=0.01, **changes):
    return [
        made_up_trial(arm, 0, step_seconds, startup_seconds=0.1, warmup=None, **changes)
        for arm in "ab"
    ]


@settings(derandomize=True, max_examples=60)
@given(st.integers(1, 500), st.integers(1, 50))
def test_rounds_share_out_every_step(steps, parts):
    assert sum(planning.steps_in_slice(steps, parts, part) for part in range(parts)) == steps


def test_trials_cover_whole_epochs_where_they_fit():
    plan = planning.for_comparison(calibrations(epoch_steps=8), 60)
    assert plan.steps[0] % 8 == 0 and not plan.partial_epoch


def test_an_epoch_that_cannot_fit_is_flagged():
    assert planning.for_comparison(calibrations(epoch_steps=10**6), 60).partial_epoch


def test_many_pairs_fit_the_budget():
    plan = planning.for_comparison(calibrations(), 60)
    assert 20 < 28 * 2 * (0.1 + 0.01 * (plan.warmup + plan.steps[0])) <= 60


def test_arms_run_sequentially_when_they_do_not_fit():
    assert planning.reason_to_run_separately(calibrations(), 1000) is None
    assert "memory" in planning.reason_to_run_separately(calibrations(), 150)


def test_a_slow_first_step_is_paid_for_in_every_pair():
    slow = calibrations()
    for calibration in slow:
        calibration.warmup = made_up_trial("a", 0, 2.0, steps=1).windows[0]
    plan = planning.for_comparison(slow, 60)
    assert 2 * 2.1 < plan.seconds(slow) <= 60 / 4


def on_gpu(reserved_gib, available_gib):
    usage = Usage(1, gpu_reserved_bytes=reserved_gib << 30, gpu_available_bytes=available_gib << 30)
    return made_up_trial("gpu", 0, 0.01, device=Hardware("cuda", "Card", 80 << 30), usage=usage)


def test_arms_must_fit_in_the_memory_that_other_jobs_leave_free():
    assert planning.reason_to_run_separately([on_gpu(10, 70)] * 2, 1000) is None
    assert "free memory" in planning.reason_to_run_separately([on_gpu(10, 15)] * 2, 1000)


@pytest.mark.parametrize("order", [1, -1])
def test_a_gpu_arm_can_be_planned_against_a_cpu_arm(order):
    mixed = [on_gpu(70, 75), calibrations()[0]][::order]
    assert planning.reason_to_run_separately(mixed, 1000) is None
    assert planning.for_comparison(mixed, 60).slices >= planning.FEWEST_SLICES


def test_progress_gives_a_running_estimate_and_the_ceiling():
    now, lines = [0.0], []
    progress = Progress(80, 400, lambda: lines.append, lambda: now[0])
    with progress.task("first", 50):
        now[0] = 20
        progress.say("pair 2", 10)
        progress.say("pair 3", 1000)
    assert lines[1:3] == [
        "first: pair 2; about 10 s of measuring left (at most 6 min)",
        "first: pair 3; about 6 min of measuring left",
    ]


def test_an_experiment_that_is_run_again_gets_its_time_back():
    progress = Progress(80, 400, lambda: print)
    progress.spent.update(first=300, second=50)
    assert (progress.seconds_left(), progress.seconds_left("first")) == (50, 350)
