from hypothesis import given, settings
from hypothesis import strategies as st

from slowbook.measure import planning
from slowbook.measure.progress import Progress
from support import made_up_trial

LOOKS = [7, 14, 28]


def pilots(step_seconds=0.01, **changes):
    return [
        made_up_trial(arm, 0, step_seconds, startup_seconds=0.1, warmup=None, **changes)
        for arm in "ab"
    ]


@settings(derandomize=True, max_examples=60)
@given(st.integers(1, 500), st.integers(1, 50))
def test_turns_share_out_every_step(steps, turns):
    assert sum(planning.share(steps, turns, turn) for turn in range(turns)) == steps


def test_trials_cover_whole_epochs_where_they_fit():
    plan = planning.for_comparison(pilots(epoch_steps=8), 60, LOOKS)
    assert plan.steps[0] % 8 == 0 and not plan.partial_epoch


def test_an_epoch_that_cannot_fit_is_flagged():
    assert planning.for_comparison(pilots(epoch_steps=10**6), 60, LOOKS).partial_epoch


def test_the_last_look_fits_the_budget():
    plan = planning.for_comparison(pilots(), 60, LOOKS)
    assert 20 < 28 * 2 * (0.1 + 0.01 * (plan.warmup + plan.steps[0])) <= 60


def test_arms_run_whole_when_they_do_not_fit():
    assert planning.why_whole(pilots(), 1000) is None
    assert "memory" in planning.why_whole(pilots(), 150)


def test_progress_counts_down_the_budget():
    now, lines = [0.0], []
    progress = Progress(80, lambda: lines.append, lambda: now[0])
    with progress.task("first", 50):
        now[0] = 20
        progress.say("pair 2")
    with progress.task("second", 30):
        pass
    assert "first: pair 2; up to 60 s of measuring left" in lines
    assert "second: starting; up to 30 s of measuring left" in lines
