"""The instruments that a notebook's cells call. Each records into the open run.

An experiment's `name` identifies it: measured again, its new result replaces the old one in
the finding, and the earlier trials stay in the run's folder.
"""

import base64
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from IPython.display import display

from slowbook.book import parameters
from slowbook.book.session import active
from slowbook.errors import BadInput, nearest
from slowbook.explain import figures, wording
from slowbook.explain.comparison import Comparison, Question
from slowbook.explain.examination import Examination, SameSamples
from slowbook.explain.passes import Calls, Profile, SameWork, Trace
from slowbook.explain.results import Result
from slowbook.explain.sweep import Sweep
from slowbook.measure.arm import Arm, check_arms
from slowbook.measure.bench import STORED_OUTPUT_CHARACTERS

R = TypeVar("R", bound=Result)


def compare(
    *arms: Arm,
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
) -> Comparison:
    """Compare each arm with the first, for up to `budget` seconds.

    `role` is "reported", "analogue", "fix" or "user", and `about` names the workload in the
    headline. `unit` is "step", or a name for what the workload's `size` counts. A pilot
    chooses `steps` and `warmup` for each trial, unless they are given. `precision` is in
    percent, as is `limit`, the slowdown against which the result's `gate` is decided.
    A negative limit is a gain that is asked for.
    """
    check_arms(arms, fewest=2)
    rules = {
        "precision": (*parameters.COMMON_RULES["precision"], None),
        "limit": (-99.0, 1e6, None),
    }
    percents = parameters.check("compare()", rules, {"precision": precision, "limit": limit})
    session = active(device)
    threshold = None if percents["limit"] is None else 1 + percents["limit"] / 100
    _check_amounts(budget, steps, warmup)
    if role not in figures.ROLE_NAMES:
        raise BadInput(f"There is no role {role!r}. {nearest(str(role), figures.ROLE_NAMES)}")
    if role == "reported":
        if not session._reported:
            raise BadInput("Call run.predict() before measuring the report's own comparison.")
        threshold = session._reported["threshold"]
    question = Question(
        name=name or _default_name("compare", arms),
        role=role,
        about=about,
        unit=unit,
        precision=(percents["precision"] or session._values["precision"]) / 100,
        threshold=threshold,
        device=wording.device(session._device()),
        quick=session._values["quick"],
    )
    experiment = session._bench.compare(
        question.name,
        arms,
        budget or session.budget,
        lambda so_far: Comparison(so_far, question)._settled(),
        steps,
        warmup,
    )
    session._observe_device(experiment)
    question = replace(question, device=wording.device(session._device()))
    return _kept(Comparison(experiment, question, session._results.__setitem__))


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
    """Explore the arms at every combination of the settings in `over`, with no intervals."""
    check_arms(arms)
    _check_amounts(budget, steps, warmup)
    over, crossed, tags = over or {}, [], {}
    for values in itertools.product(*over.values()):
        point = dict(zip(over, values, strict=True))
        for arm in arms:
            label = ", ".join([arm.label, *(f"{key}={value}" for key, value in point.items())])
            crossed.append(arm.but(label, **point))
            tags[label] = point | {"arm": arm.label}
    experiment = active()._bench.sweep(
        name or _default_name("sweep", arms),
        crossed,
        budget or active().budget,
        trials,
        steps,
        warmup,
    )
    return _kept(Sweep(experiment, tags, len(arms), unit))


def trace(*arms: Arm, steps: int, warmup: int = 0, name: str | None = None) -> Trace:
    """Run each arm alone, once, to see what happens step by step."""
    check_arms(arms)
    _check_amounts(None, steps, warmup)
    name = name or _default_name("trace", arms)
    return _kept(Trace(active()._bench.once(name, "trace", arms, warmup, steps)))


def profile(
    *arms: Arm, steps: int = 5, warmup: int = 2, name: str | None = None, calls: bool = False
) -> Profile:
    """Time each arm's operators, in a pass apart from any timed one.

    With `calls`, the frame has a row for every call from Python, with its arguments.
    """
    check_arms(arms)
    _check_amounts(None, steps, warmup)
    name, kind = name or _default_name("profile", arms), "calls" if calls else "profile"
    experiment = active()._bench.once(
        name, kind, arms, warmup, then={"command": kind, "steps": steps}
    )
    return _kept(Calls(experiment) if calls else Profile(experiment))


def examine(arm: Arm, seconds: float = 3.0) -> Examination:
    """Find a job's causes, and predict the gain of each fix that can be made from outside.

    It is timed for `seconds`; the interventions that follow take about twice as long.
    """
    check_arms([arm])
    _check_amounts(seconds, None, None)
    then = {"command": "examine", "seconds": seconds}
    result = Examination(active()._bench.once("examination", "examine", [arm], then=then))
    predictions = f"{result._experiment.folder}/predictions.json"
    active()._run.write(predictions, {"candidates": result.candidates})
    return _kept(result)


def same_work(
    *arms: Arm, steps: int = 5, tolerance: float | None = None, epoch: bool = False
) -> SameWork:
    """Check that each arm's steps get the first arm's batches, and return its tensors.

    With `epoch`, check instead that a DataLoader gives the same samples, in any order.
    """
    check_arms(arms, fewest=2)
    if epoch:
        name, asked = f"samples of {arms[-1].label}", {"command": "samples", "seconds": 4.0}
        return _kept(SameSamples(active()._bench.once(name, "samples", arms, then=asked), 0.0))
    _check_amounts(None, steps, None)
    # A GPU's convolutions round to TF32, and add up in no fixed order.
    tolerance = (1e-3 if active().on_gpu else 1e-5) if tolerance is None else tolerance
    name, then = f"same work as {arms[0].label}", {"command": "checksums", "steps": steps}
    return _kept(SameWork(active()._bench.once(name, "same_work", arms, then=then), tolerance))


def try_step(arm: Arm) -> None:
    """Run one step of an arm, and show what it prints, or its traceback."""
    check_arms([arm])
    trial = active()._bench.once(f"try {arm.label}", "try_step", [arm], steps=1).trials[0]
    took = wording.seconds(trial.seconds_per())
    print(
        f"{trial.output[-STORED_OUTPUT_CHARACTERS:]}The first step of “{arm.label}” ran, in {took}."
    )


def show(plot: Any, alt: str, opening: bool = False) -> None:
    """Show a figure, axes or seaborn grid, with a description for those who cannot see it.

    An `opening` figure takes the place of the plot of ratios on the report's first screen.
    """
    png = figures.to_png(plot.figure, active()._scrub)
    if opening:
        active()._opening_figure = png, alt
    image = base64.b64encode(png).decode()
    described = {"image/png": {"alt": alt, "width": 640}}
    display({"image/png": image, "text/plain": alt}, raw=True, metadata=described)


def _kept(result: R) -> R:
    active()._observe_device(result._experiment)
    results = active()._results
    name = result._experiment.name
    # Readings in other units came from the trials that have now been replaced.
    for old in [key for key in results if key != name and results[key]._experiment.name == name]:
        del results[old]
    results[name] = result
    if active()._implicit:
        active().conclude()
    return result


def _default_name(kind: str, arms: Sequence[Arm]) -> str:
    return f"{kind} of {' and '.join(arm.label for arm in arms)}"


def _check_amounts(budget: float | None, steps: int | None, warmup: int | None) -> None:
    if budget is not None and not (isinstance(budget, int | float) and budget > 0):
        raise BadInput(f"budget cannot be {budget!r}. Give a number of seconds above 0.")
    for name, count, least in (("steps", steps, 1), ("warmup", warmup, 0)):
        if count is not None and not (isinstance(count, int) and count >= least):
            raise BadInput(f"{name} cannot be {count!r}. Give a whole number, {least} or more.")
