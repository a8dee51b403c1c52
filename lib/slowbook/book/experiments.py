"""The measuring functions that a notebook's cells call. Each stores its result in the open run.

An experiment's `name` identifies it: measured again, its new result replaces the old one in
the finding, and the earlier trials stay in the run's folder.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from IPython.display import display

from slowbook import addons, redaction
from slowbook.book import edits, parameters, repeats
from slowbook.book.session import active
from slowbook.book.state import State
from slowbook.errors import BadInput, OutOfTime, nearest
from slowbook.explain import figures, wording
from slowbook.explain.comparison import Comparison, Question
from slowbook.explain.passes import CallProfile, CheckResult, Profile, SameSamples, SameWork, Trace
from slowbook.explain.results import Result, TextResult
from slowbook.explain.sweep import Point, Sweep
from slowbook.measure.arm import Arm, as_arms, check_arms
from slowbook.measure.stopping import TimeAllowance
from slowbook.measure.trials import Experiment
from slowbook.worker import commands

# The share of a notebook's time planned for each of: main comparison, related case and fixes.
PLANNED_SHARE = 1 / 3
LATER_SHARE, EXPLORING_SHARE = 0.25, 0.15  # of the time that is left
USUAL_WHY_LIMIT = 10.0  # percent
SHORTEST_PLAN_SECONDS = 1.0
FITTING_TRIALS = 5
FITTING_SECONDS = 0.3

R = TypeVar("R", bound=Result)


def compare(
    *given: Arm | Callable[..., Any],
    name: str | None = None,
    role: str = "user",
    about: str = "",
    budget: float | None = None,
    unit: str | None = None,
    steps: int | None = None,
    warmup: int | None = None,
    device: str | None = None,
    precision: float | None = None,
    limit: float | None = None,
    subject: str = "",
    share: float | None = None,
) -> Comparison:
    """Time each variant against the first, until the result is decided or the time is up.

    A variant is an `Arm`, or a plain function that takes one step.

    `budget` limits the comparison to that many seconds. `share` limits it to that fraction of the
    run's remaining time, to leave some for later comparisons.

    `role` is "reported" (the original issue's comparison), "analogue" (a related case), "why" (a
    test of the cause), "fix" or "user". The first two are decided against the prediction's
    threshold. "why" is decided against `limit`, which then defaults to 10. In the answer, `about`
    names the workload and `subject` names the change, as in "varying the height".

    `unit` is "step", or a name for what the workload's `size` counts. A calibration run chooses
    `steps` and `warmup` for each trial, unless they are given.

    `precision` and `limit` are in percent. `limit` is the slowdown at which the result's regression
    check, `gate`, fails. A negative limit asks for a gain.
    """
    check_arms(arms := as_arms(given), fewest=2)
    rules = {
        "precision": (*parameters.COMMON_RULES["precision"], None),
        "limit": (-99.0, 1e6, None),
        "share": (0.01, 1.0, None),
    }
    limit = USUAL_WHY_LIMIT if role == "why" and limit is None else limit
    asked = {"precision": precision, "limit": limit, "share": share}
    percents = parameters.check("compare()", rules, asked)
    state, _ = active(device)
    threshold = None if percents["limit"] is None else 1 + percents["limit"] / 100
    check_amounts(budget, steps, warmup)
    if role not in wording.ROLE_NAMES:
        raise BadInput(f"There is no role {role!r}. {nearest(str(role), wording.ROLE_NAMES)}")
    if role == "reported" and not state.reported:
        raise BadInput("Call run.predict() before measuring the comparison that it predicts.")
    if state.reported and role != "reported" and percents["share"] is None:
        percents["share"] = LATER_SHARE  # leave time for later comparisons
    if role in ("reported", "analogue") and state.reported:
        threshold = state.reported["threshold"]
    question = Question(
        name=name or _default_name("compare", arms),
        role=role,
        about=about,
        unit=unit,
        precision=(percents["precision"] or state.values["precision"]) / 100,
        threshold=threshold,
        device=wording.device(state.device),
        quick=state.values["quick"],
        subject=subject,
        amounts=(steps, warmup),
    )
    experiment = state.bench.compare(
        question.name,
        arms,
        _time_allowance(state, question, budget, percents["share"]),
        lambda so_far: Comparison(so_far, question).stopping_status(),
        steps,
        warmup,
        limit=max(threshold - 1, 0.0) if threshold and role == "user" else 0.0,
    )
    used = dict.fromkeys(
        wording.device(wording.device_name(trial.facts.device)) for trial in experiment.trials
    )
    question = replace(question, device=" and ".join(used))
    result = Comparison(experiment, question, state.results.__setitem__, state.scrub)
    if role == "user" and result.gate == "passed":
        for check in addons.every("before_passing"):
            check(experiment)
    return keep_result(result)


def fit(arm: Arm, setting: str, *, seconds: tuple[float, float], limits: tuple[int, int]) -> int:
    """Find a value of an integer setting at which a step's time is within the range `seconds`.

    The values tried are multiples of 8 within `limits`. If none reaches the range, the nearest is
    returned.

    Pass the baseline variant, with a first guess for `setting`. No other variant is run, so no time
    ratio can steer the choice.
    """
    check_arms([arm])
    if not isinstance(value := arm.settings.get(setting), int):
        raise BadInput(f"Give the variant an integer for {setting}, as a first guess.")
    (state, _), wanted = active(), math.sqrt(seconds[0] * seconds[1])
    state.progress.more_follows = True
    # The middle half of the range, so that the machine's drift does not carry a step out of it.
    tolerance = math.log(seconds[1] / seconds[0]) / 4
    misses: dict[int, float] = {}
    while value not in misses and len(misses) < (1 if state.values["quick"] else FITTING_TRIALS):
        name, tried = f"step time of {arm.label} at {setting} {value}", arm.but(arm.label)
        tried.settings[setting] = value
        trial = state.bench.once(name, "fit", [tried], 5, 5, seconds=FITTING_SECONDS).trials[0]
        misses[value] = math.log(trial.seconds_per() / wanted)
        if abs(misses[value]) > tolerance:
            value = min(max(_next_guess(misses), limits[0]), limits[1])
    best = min(misses, key=lambda value: abs(misses[value]))
    state.fitted.add(setting)
    if setting in state.sizes:
        state.sizes[setting] = best
    took = wording.seconds(wanted * math.exp(misses[best]))
    display(TextResult(f"Fitted to this machine: at {setting} = {best}, a step takes {took}."))
    return best


def _next_guess(misses: dict[int, float]) -> int:
    """Choose the next size to try for a wanted step time, assuming time is a power of the size.

    `misses` maps each size tried so far to the log of its step time over the wanted time.
    """
    *earlier, (size, miss) = misses.items()
    power = (miss - earlier[-1][1]) / math.log(size / earlier[-1][0]) if earlier else 1.5
    factor = math.exp(-miss / min(max(power, 0.5), 3))
    return 8 * round(size * min(max(factor, 1 / 4), 4) / 8)


def sweep(
    *arms: Arm,
    over: Mapping[str, Sequence[Any]] | None = None,
    name: str | None = None,
    budget: float | None = None,
    unit: str = "step",
    trials: int = 3,
    steps: int | None = None,
    warmup: int | None = None,
) -> Sweep:
    """Time the variants a few times at every combination of the settings in `over`.

    If a comparison in this run has already measured a combination, its trials are reused.
    """
    check_arms(arms)
    check_amounts(budget, steps, warmup)
    (state, _), name, over = active(), name or _default_name("sweep", arms), over or {}
    points = [dict(zip(over, values, strict=True)) for values in itertools.product(*over.values())]
    groups = [[_at_point(arm, point) for arm in arms] for point in points]
    sources, others = state.bench.sources(arms), [r for n, r in state.results.items() if n != name]
    earlier = [repeats.earlier_trials(group, sources, (steps, warmup), others) for group in groups]
    # If every point was measured before, the user is repeating the sweep on purpose.
    earlier = [None] * len(earlier) if all(earlier) else earlier
    new = [arm for group, known in zip(groups, earlier, strict=True) if not known for arm in group]
    usual = max(min(state.progress.budget, _seconds_left(state, name)), SHORTEST_PLAN_SECONDS)
    if state.exploring:
        _require_time(new)
        usual = min(usual, EXPLORING_SHARE * state.progress.ceiling)
    experiment = state.bench.sweep(name, new, budget or usual, trials, steps, warmup)
    measured = [
        Point(point, known[1], known[0])
        if known
        else Point(point, [experiment.counted(arm) for arm in group])
        for point, group, known in zip(points, groups, earlier, strict=True)
    ]
    return keep_result(Sweep(experiment, [arm.label for arm in arms], measured, unit))


def _at_point(arm: Arm, point: Mapping[str, Any]) -> Arm:
    """Return a copy of a variant with one combination of a sweep's settings applied."""
    return arm.but(", ".join([arm.label, *(f"{k}={value}" for k, value in point.items())]), **point)


def trace(*arms: Arm, steps: int, warmup: int = 0, name: str | None = None) -> Trace:
    """Run each variant once, by itself, and record the time of every step."""
    check_arms(arms)
    check_amounts(None, steps, warmup)
    name = name or _default_name("trace", arms)
    return keep_result(Trace(run_once(name, "trace", arms, warmup, steps=steps)))


def profile(
    *arms: Arm, steps: int = 5, warmup: int = 2, name: str | None = None, calls: bool = False
) -> Profile:
    """Time each variant's operators with the PyTorch profiler, in a separate run.

    With `calls`, the result's data frame has a row for every call from Python, with its arguments.
    """
    check_arms(arms)
    check_amounts(None, steps, warmup)
    name, kind = name or _default_name("profile", arms), "calls" if calls else "profile"
    command = commands.RecordCalls if calls else active()[0].bench.profiling
    experiment = run_once(name, kind, arms, warmup, then=command(steps))
    if not calls and any(t.on_gpu and t.found.gpu_busy_seconds is None for t in experiment.trials):
        # A torch built without Kineto records no GPU kernels, and adds their time to the next
        # operator that waits for the GPU.
        waiting = [arm.but(arm.label, env={"CUDA_LAUNCH_BLOCKING": 1}) for arm in arms]
        experiment = run_once(name, kind, waiting, warmup, then=command(steps))
    return keep_result(CallProfile(experiment) if calls else Profile(experiment))


def same_work(
    *arms: Arm, steps: int = 5, tolerance: float | None = None, epoch: bool = False
) -> CheckResult:
    """Check that each variant gets the same batches and returns the same tensors as the first.

    `tolerance` is how far two outputs may be apart, as a share of their norm.
    A script's step returns nothing, so its losses, gradients and updates are compared.
    With `epoch`, check instead that a DataLoader gives the same samples, in any order.
    """
    check_arms(arms, fewest=2)
    if epoch:
        name, asked = f"samples of {arms[-1].label}", commands.ListSamples(seconds=4.0)
        return keep_result(SameSamples(run_once(name, "samples", arms, then=asked)))
    check_amounts(None, steps, None)
    if not all(active()[0].bench.locate(arm).function for arm in arms):
        check = addons.service("same work", "Checking a script")
        return keep_result(check(active()[0].bench, arms, steps))
    # A GPU's convolutions round to TF32, and add up in no fixed order.
    tolerance = (5e-3 if active()[1].on_gpu else 1e-5) if tolerance is None else tolerance
    name, then = f"same work as {arms[0].label}", commands.TakeChecksums(steps)
    return keep_result(SameWork(run_once(name, "same_work", arms, then=then), tolerance))


def try_step(arm: Arm) -> None:
    """Run one step of a variant, and show what it prints, or its traceback."""
    check_arms([arm])
    trial = run_once(f"try {arm.label}", "try_step", [arm], steps=1).trials[0]
    took = wording.seconds(trial.seconds_per())
    print(redaction.redactor()(f"{trial.output}The first step of “{arm.label}” ran, in {took}."))


def show(plot: Any, alt: str, opening: bool = False) -> None:
    """Display a matplotlib figure, axes or seaborn grid, with `alt` as its alternative text.

    With `opening`, the figure replaces the plot of time ratios at the top of the report.
    """
    state, _ = active()
    png = figures.to_png(plot.figure, state.scrub)
    if opening:
        state.opening_figure = png, alt
    figures.show_png(png, alt)


def _time_allowance(
    state: State, question: Question, budget: float | None, share: float | None
) -> TimeAllowance:
    """Work out how much of the run's remaining time a comparison may use."""
    if budget:
        return TimeAllowance(budget, budget, budget)
    state.progress.more_follows |= share is not None
    left = _seconds_left(state, question.name)
    fair_share = (share or 1) * left
    usual = state.progress.budget * (1 if question.role == "user" else PLANNED_SHARE)
    planned = max(min(usual, fair_share), SHORTEST_PLAN_SECONDS)
    return TimeAllowance(planned, fair_share, left)


def _seconds_left(state: State, name: str) -> float:
    """Return the seconds of the run's time limit that the named experiment may still use."""
    # Without `start` there is no notebook to share the time, so each call has all of it.
    return state.progress.ceiling if state.implicit else state.progress.seconds_left(name)


def keep_result(result: R) -> R:
    """Store an experiment's result in the notebook's current run, and return the result."""
    state, session = active()
    state.keep(result)
    edited, _ = edits.describe_edits(
        state.run.finding()["notebook"], state.run, [result.experiment]
    )
    if edited:
        names = wording.listed([name["workload"] for name in edited])
        display(
            TextResult(f"Edited: this ran {names} as you changed it, and not as it was shipped.")
        )
    if state.implicit:
        session.conclude()
    return result


def run_once(
    name: str, kind: str, arms: Sequence[Arm], warmup: int = 0, **asked: Any
) -> Experiment:
    """Run each variant once, by itself, and return the Experiment that holds the trials."""
    _require_time(arms)
    return active()[0].bench.once(name, kind, arms, warmup, **asked)


def _require_time(arms: Sequence[Arm]) -> None:
    """Inside `run.explore`, raise OutOfTime if there is no time for one trial of each variant."""
    state, _ = active()
    fits = state.bench.least_seconds(arms) < state.progress.seconds_left()
    if state.exploring and not (fits or state.values["quick"]):
        raise OutOfTime


def _default_name(kind: str, arms: Sequence[Arm]) -> str:
    """Return a default name for an experiment, such as "compare of A and B"."""
    return f"{kind} of {' and '.join(arm.label for arm in arms)}"


def check_amounts(budget: float | None, steps: int | None, warmup: int | None) -> None:
    """Raise BadInput unless the time budget, steps and warm-up steps are each valid or None."""
    if budget is not None and not (isinstance(budget, int | float) and budget > 0):
        raise BadInput(f"budget cannot be {budget!r}. Give a number of seconds above 0.")
    for name, count, least in (("steps", steps, 1), ("warmup", warmup, 0)):
        if count is not None and not (isinstance(count, int) and count >= least):
            raise BadInput(f"{name} cannot be {count!r}. Give a whole number, {least} or more.")
