"""Recognize variants that a run has already measured, so that each gets only one result."""

import ast
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from slowbook.explain import wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Result
from slowbook.measure import statistics
from slowbook.measure.arm import Arm
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.findings import Caveat, Named

# A result from only a few trials has no confidence interval. Its range of ratios, widened by this
# factor, is used instead.
EXPLORATORY_MARGIN = 1.1


def earlier_trials(
    arms: Sequence[Arm],
    sources: Mapping[str, str],
    amounts: tuple[int | None, int | None],
    results: Iterable[Result],
) -> tuple[str, list[list[Trial]]] | None:
    """Find an earlier comparison of the same variants, with the same step and warm-up counts.

    Return its name and each variant's trials, or None if there is no such comparison.
    """
    wanted = [_identity(arm, sources) for arm in arms]
    for result in results:
        if isinstance(result, Comparison) and result.amounts == amounts:
            experiment, known = result.experiment, _by_identity(result.experiment)
            if len(set(wanted)) == len(wanted) and set(wanted) <= set(known):
                return experiment.name, [
                    experiment.counted(known[comparison]) for comparison in wanted
                ]
    return None


def disagreements(experiments: Iterable[Experiment]) -> Iterator[Caveat]:
    """Yield a caveat wherever two experiments got conflicting time ratios for the same variants."""
    timed = [
        (experiment, _by_identity(experiment))
        for experiment in experiments
        if experiment.kind in _TIMED
    ]
    for (first, ours), (second, theirs) in itertools.combinations(timed, 2):
        shared = [identity for identity in ours if identity in theirs]
        for other in shared[1:]:
            baseline, candidate = ours[shared[0]], ours[other]
            one, low, high = _ratio(first, baseline, candidate)
            two, other_low, other_high = _ratio(second, theirs[shared[0]], theirs[other])
            if high < other_low or other_high < low:
                text = (
                    f"“{candidate.label}” was measured against “{baseline.label}” twice, and the "
                    f"results disagree: {wording.ratio(one)}× the time in “{first.name}”, and "
                    f"{wording.ratio(two)}× in “{second.name}”. The ratio depends on something "
                    "that was not held the same, such as the machine's load or the steps timed."
                )
                yield Caveat(code="measured_twice", text=text)


_TIMED = ("compare", "sweep")


def _ratio(experiment: Experiment, *arms: Arm) -> tuple[float, float, float]:
    """Return the second variant's step time over the first's, with a lower and an upper bound."""
    baseline, candidate = ([t.seconds_per() for t in experiment.counted(arm)] for arm in arms)
    result = statistics.estimate(baseline, candidate)
    if experiment.kind == "compare" and result.low and result.high:
        return result.time_ratio, result.low, result.high
    ratios = [theirs / ours for ours, theirs in zip(baseline, candidate, strict=True)]
    return result.time_ratio, min(ratios) / EXPLORATORY_MARGIN, max(ratios) * EXPLORATORY_MARGIN


def _by_identity(experiment: Experiment) -> dict[str, Arm]:
    """Return an experiment's variants, keyed by their code, settings and environment."""
    return {_identity(arm, experiment.sources): arm for arm in experiment.arms}


def _identity(arm: Arm, sources: Mapping[str, str]) -> str:
    """Return a key for everything that decides what a variant runs. Its label is not part of it."""
    settings = _defaults(arm, sources) | arm.settings
    how = [arm.python, arm.env, arm.outside, arm.job_changes]
    parts = [arm.workload, sorted(sources.values()), settings, how]
    return json.dumps(parts, sort_keys=True, default=repr)


def _defaults(arm: Arm, sources: Mapping[str, str]) -> Named:
    """Return the literal default arguments of a variant's `build` function.

    A variant that passes a default explicitly is the same as one that leaves it out.
    """
    file, _, function = arm.workload.partition(":")
    text = next((text for path, text in sources.items() if Path(path).stem == Path(file).stem), "")
    defaults = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and node.name == (function or "build"):
                for name, value in zip(
                    node.args.args[::-1], node.args.defaults[::-1], strict=False
                ):
                    with suppress(ValueError):
                        defaults[name.arg] = ast.literal_eval(value)
    return defaults
