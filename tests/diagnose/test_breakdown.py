"""The time breakdown of a job's time, and the verdict of health, on made-up timelines."""

import random

import pytest

from slowbook.records.location import Location
from slowbook_diagnose.causes.weighing import find_causes, with_compute_verdict
from slowbook_diagnose.profile import rows
from slowbook_diagnose.profile.breakdown import PHASES, Breakdown, RarePhase
from slowbook_diagnose.profile.inside.timeline import (
    IN_BACKWARD,
    Moment,
    Operation,
    Place,
    Timeline,
)
from slowbook_diagnose.traces.inside.traced import Charge, TraceSummary
from test_rules import made_up

STEPS = range(40)


def line(number):
    return Location("/job.py", number, "main")


def place(phase, number, within=""):
    return Place(phase, line(number), within, line(number))


def timeline(seconds, operations=(), rare=()):
    moments = [Moment(0, each, step, at) for step in STEPS for at, each in seconds.items()]
    return Timeline([*moments, *rare], list(STEPS), list(operations))


def operation(number, seconds, backward=0.0, name="linear", small_calls=0):
    arithmetic = 0.0 if small_calls else seconds + backward
    at = place("forward", number)
    return Operation(at, name, small_calls or 1, small_calls, seconds, backward, arithmetic)


def by_line(account):
    return account.shares_by(lambda place: (place.location.line, place.phase))


def test_the_phases_sum_to_one_and_charging_lines_loses_no_time():
    rng = random.Random(0)
    for _ in range(50):
        seconds = {place(rng.choice(PHASES), n, IN_BACKWARD): rng.random() for n in range(9)}
        operations = [operation(n, rng.random(), rng.random()) for n in range(rng.randrange(4))]
        account = Breakdown(timeline(seconds, operations))
        assert sum(account.share(phase) for phase in PHASES) == pytest.approx(1)
        assert account.step_seconds == pytest.approx(sum(seconds.values()))


def test_backward_time_goes_to_the_forward_lines_but_a_hooks_stays_in_the_hook():
    seconds = {place("backward", 9, IN_BACKWARD): 8, place("backward", 5): 2}
    account = Breakdown(timeline(seconds, [operation(1, 1, 3), operation(2, 5, 1)]))
    expected = {(1, "backward"): 0.6, (2, "backward"): 0.2, (5, "backward"): 0.2}
    assert by_line(account) == pytest.approx(expected)


def test_a_kernel_goes_to_the_line_that_launched_it_and_not_to_the_one_that_waits():
    seconds = {place("forward", 1): 1, place("other", 2): 9}
    operations = [operation(1, 0.1, name="linear"), operation(2, 0.1, name="item")]
    # A trace has only the line at which the function is defined.
    defined = place("forward", 1).location._replace(line=99)
    kernels = Charge("computing", "", "forward", defined, "", "aten::linear", 10)
    traced = TraceSummary("A card", None, None, [10], [kernels], [], 0.0, {}, [], [])
    assert by_line(Breakdown(timeline(seconds, operations), None, traced)) == {(1, "forward"): 1}


@pytest.mark.parametrize("steps", [(0, 13, 26, 39), (6, 19, 32)])
def test_a_rare_phase_counts_at_its_rate_however_the_stretch_cuts_its_cycle(steps):
    saves = [Moment(0, 13, step, place("checkpoint", 2)) for step in steps]
    account = Breakdown(timeline({place("forward", 1): 1}, rare=saves))
    assert account.share("checkpoint") == pytest.approx(0.5)


def test_what_follows_an_epoch_is_spread_over_its_steps():
    later = {"validation": RarePhase(1000, {place("validation", 2): 0.25})}
    account = Breakdown(timeline({place("forward", 1): 1}), seen_later=later)
    assert account.share("validation") == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("own", "kinds"),
    [
        (operation(1, 0.009), ["compute"]),
        (operation(1, 0.001), []),  # the line waits for something that no rule knows
        (operation(1, 0.009, small_calls=900), ["small_operators"]),
    ],
)
def test_health_is_earned_by_arithmetic_and_never_by_the_lack_of_a_cause(own, kinds):
    job = made_up(timeline=timeline({place("forward", 1): 0.01}, [own]))
    assert [cause.kind for cause in with_compute_verdict(job, find_causes(job)[0])] == kinds


def test_a_job_that_could_not_be_sampled_is_all_unexplained():
    assert rows.phases(made_up()) == [{"phase": "unexplained", "share": 1.0}]
