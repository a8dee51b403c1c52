"""Turn paired trials into ratios, intervals and verdicts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure

from slowbook import addons
from slowbook.errors import BadInput
from slowbook.explain import builds, caveats, figures, wording
from slowbook.explain.results import Result, is_clear_gain, seconds_per, wait_share
from slowbook.measure import statistics
from slowbook.measure.arm import Arm
from slowbook.measure.progress import duration
from slowbook.measure.stopping import StoppingStatus
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.findings import Caveat, ComparisonRow

SAME_SIZE_TOLERANCE = 0.005
OUTCOME_PRECISION = 0.1  # enough for a ratio whose outcome is already clear
PAIRS_TO_PUBLISH = 5  # on fewer, even a decided ratio has an interval too wide to quote


@dataclass(frozen=True)
class Question:
    """A comparison's options: its name, role, unit, wanted precision and threshold."""

    name: str
    role: str = "user"
    about: str = ""
    unit: str | None = None
    precision: float = 0.01
    threshold: float | None = None
    device: str = ""
    quick: bool = False
    subject: str = ""
    second_reading: bool = False  # the trials were measured to answer another question
    is_reversed: bool = False  # the last variant is the baseline
    amounts: tuple[int | None, int | None] = (None, None)  # the steps and warm-up asked for


class Comparison(Result):
    """The result of `compare`: each candidate's time over the baseline's, with an interval."""

    def __init__(
        self,
        experiment: Experiment,
        question: Question,
        keep: Callable[[str, Result], None] = lambda name, result: None,
        scrub: Callable[[str], str] = str,
    ) -> None:
        super().__init__(experiment)
        self._question, self._keep, self._scrub = question, keep, scrub
        self.amounts = question.amounts
        self.irrelevant_caveats: set[str] = set()  # the codes of the caveats to leave out
        arms = experiment.arms[:: -1 if question.is_reversed else 1]
        self._baseline, *self._candidates = map(experiment.counted, arms)
        self._unit = question.unit or _natural_unit([self._baseline, *self._candidates])
        self._estimates = [
            statistics.estimate(
                [trial.seconds_per(self._unit) for trial in self._baseline],
                [trial.seconds_per(self._unit) for trial in candidate],
                len(self._candidates),
            )
            for candidate in self._candidates
        ]

    @property
    def frame(self) -> pd.DataFrame:
        """A data frame with each candidate variant's times, time ratio, interval and verdict."""
        return pd.DataFrame(self.rows())

    @property
    def gate(self) -> str | None:
        """The state of the regression check, or None if no limit was given.

        It is "tripped" if any candidate is past the limit, "passed" if none is, or "undecided".
        """
        limit = self._question.threshold
        if limit is None:
            return None
        outcomes = {estimate.outcome(limit) for estimate in self._estimates}
        if "reproduced" in outcomes:
            return "tripped"
        return "passed" if outcomes == {"not reproduced"} else "undecided"

    @property
    def imported(self) -> dict[str, dict[str, str]]:
        """For each variant's label, the user's files that it imported, each with a hash."""
        return {arm.label: _imported(self.experiment, arm) for arm in self.experiment.arms}

    @property
    def build_changes(self) -> str:
        """A phrase that says how the first and last variants' builds of torch differ."""
        arms = self.experiment.arms
        return builds.in_words(builds.differences(self.builds, [arms[0].label, arms[-1].label]))

    @property
    def is_above(self) -> bool | None:
        """Whether a candidate's time ratio is above the limit, or None if that is undecided."""
        return {"tripped": True, "passed": False}.get(self.gate or "")

    def in_words(self) -> str:
        """Describe the first candidate variant's result, as in `1.31× the time (1.27 to 1.35)`."""
        return wording.measured(self.rows()[0])

    def plot(self) -> plt.Axes:
        """Draw each variant's time ratio to the baseline, its interval, and each pair of runs."""
        ratios = [
            [
                theirs.seconds_per(self._unit) / ours.seconds_per(self._unit)
                for ours, theirs in zip(self._baseline, candidate, strict=True)
            ]
            for candidate in self._candidates
        ]
        return figures.pairs(self.rows(), ratios)

    def _ipython_display_(self) -> None:
        """Show the comparison's plot and table in a notebook."""
        with plt.rc_context():  # in a user's own notebook, the theme is theirs
            figures.set_theme()
            png = figures.to_png(cast(Figure, self.plot().figure), self._scrub)
        figures.show_png(png, self._scrub(" ".join(self.answers())))
        display({"text/html": self.html(), "text/plain": repr(self)}, raw=True)

    def step_seconds(self, candidate: Arm) -> tuple[float, float]:
        """Return the mean seconds per step of the baseline, and of the variant `candidate`."""
        theirs = self.experiment.counted(candidate)
        return seconds_per(self._baseline, "step"), seconds_per(theirs, "step")

    def per(self, unit: str) -> "Comparison":
        """Return this comparison as time per `unit`, such as "token", instead of time per step.

        `unit` names what the workload's `size` counts. Nothing is measured again.
        """
        return self._reinterpreted(name=f"{self._question.name} per {unit}", unit=unit)

    def as_fix(self) -> "Comparison":
        """Return this comparison with its two variants swapped, so a slowdown reads as a gain."""
        if self._candidates[1:]:
            raise BadInput("Only a comparison of two variants can be read as a fix.")
        name = f"{self._question.name}, as a fix"
        return self._reinterpreted(name=name, role="fix", subject="", is_reversed=True)

    def of(self, experiment: Experiment) -> "Comparison":
        """Return a comparison with the same options, computed from another experiment's trials."""
        return Comparison(experiment, self._question, self._keep, self._scrub)

    def _reinterpreted(self, **changes: Any) -> "Comparison":
        """Store and return a new comparison of the same trials, with `changes` to its options."""
        question = replace(self._question, threshold=None, second_reading=True, **changes)
        again = Comparison(self.experiment, question, self._keep, self._scrub)
        self._keep(question.name, again)
        return again

    def stopping_status(self) -> StoppingStatus:
        """Say whether the comparison is decided and precise, and the pairs of runs that needs."""
        asked, estimates = self._question, self._estimates
        if estimates[0].low is None:
            return StoppingStatus()
        decided = [_is_decided(estimate, asked) for estimate in estimates]
        one_is_enough = [_is_enough_alone(estimate, asked) for estimate in estimates]
        if any(one_is_enough) or not all(decided) and asked.role == "fix":
            # The other candidates cannot change the answer, so they are not waited for.
            chosen = [e for e, enough in zip(estimates, one_is_enough, strict=True) if enough]
            estimates = [
                max(chosen or estimates, key=lambda estimate: _size_of_effect(estimate, asked))
            ]
        is_regression_check = asked.role in ("user", "fix") and asked.threshold is not None
        precision = max(asked.precision, OUTCOME_PRECISION if asked.threshold else 0)
        has_pairs = asked.role == "user" or len(self._baseline) >= PAIRS_TO_PUBLISH

        def pairs_for(half_width: Callable[[statistics.Estimate], float]) -> int:
            """Estimate the pairs of runs that narrow every confidence interval to `half_width`."""
            candidates = len(self._candidates)
            return max(
                statistics.pairs_needed(e.spread, half_width(e), candidates) for e in estimates
            )

        return StoppingStatus(
            decided=any(one_is_enough) or all(decided),
            # A regression check needs no more than its answer.
            precise=is_regression_check
            or (has_pairs and all(estimate.precise(precision) for estimate in estimates)),
            pairs_to_decide=pairs_for(lambda estimate: _half_width_to_decide(estimate, asked)),
            pairs_to_be_precise=0
            if is_regression_check
            else pairs_for(lambda e: e.wanted_half_width(precision)),
        )

    def rows(self) -> list[ComparisonRow]:
        """Return each candidate variant's times, ratio and verdict, as stored in finding.json."""
        asked, rows = self._question, list[ComparisonRow]()
        for candidate, estimate in zip(self._candidates, self._estimates, strict=True):
            label, verdict = candidate[0].arm, estimate.verdict(asked.precision)
            rows.append(
                {
                    "id": asked.name if len(self._candidates) == 1 else f"{asked.name}: {label}",
                    "role": asked.role,
                    "about": asked.about,
                    "subject": asked.subject if len(self._candidates) == 1 else "",
                    "threshold": asked.threshold,
                    "baseline": self._baseline[0].arm,
                    "candidate": label,
                    "method": self.experiment.method,
                    "pairs": len(candidate),
                    "unit": self._unit,
                    "baseline_seconds": seconds_per(self._baseline, self._unit),
                    "candidate_seconds": seconds_per(candidate, self._unit),
                    "time_ratio": estimate.time_ratio,
                    "low": estimate.low,
                    "high": estimate.high,
                    "verdict": verdict,
                    "negligible": verdict != "equivalent" and estimate.within(asked.precision),
                    "baseline_wait_share": wait_share(self._baseline),
                    "candidate_wait_share": wait_share(candidate),
                    "same_trials_as": self.experiment.name if asked.second_reading else None,
                }
            )
        return rows

    def caveats(self) -> list[Caveat]:
        """Return warnings about what could make this comparison misleading, such as drift."""
        if self._question.is_reversed:  # the original comparison has them
            return []
        collected = caveats.of_experiment(self.experiment)
        for more_caveats in addons.every("caveats"):
            collected += more_caveats(self.experiment)
        for row, candidate in zip(self.rows(), self._candidates, strict=True):
            collected += caveats.of_pair(row, self._baseline, candidate, self._question.precision)
        if not (self._question.quick or self._question.second_reading):
            collected += self._undecided_caveats()
        collected = [
            caveat for caveat in collected if caveat["code"] not in self.irrelevant_caveats
        ]
        return [caveat for index, caveat in enumerate(collected) if caveat not in collected[:index]]

    def _has_confirmed_a_gain(self) -> bool:
        """Say whether a fix is clearly faster, and its estimated time ratio meets the threshold."""
        threshold = self._question.threshold
        if self._question.role != "fix" or threshold is None:
            return False
        return all(is_clear_gain(row, threshold) for row in self.rows())

    def _undecided_caveats(self) -> list[Caveat]:
        """If the comparison is undecided, return a caveat that says how much time it would need."""
        pairs, stopping_status = len(self._baseline), self.stopping_status()
        if stopping_status.decided or self._has_confirmed_a_gain():
            return []
        wanted = max(stopping_status.pairs_to_decide, math.ceil(1.5 * pairs))
        needed = duration((wanted + 1) * self.experiment.seconds_per_round)
        if pairs < statistics.FEWEST_PAIRS:
            text = (
                f"Time ran out after {pairs} of the {statistics.FEWEST_PAIRS} pairs of runs that "
                f"an interval needs. Raise the budget: this comparison needs {needed} or more."
            )
            return [{"code": "no_interval", "text": text}]
        advice = f"About {needed} might settle it: raise the budget, or use a quieter machine."
        if wanted > statistics.MOST_PAIRS:
            advice = "It needs a quieter machine or longer trials: raise the budget, or the steps."
        text = f"{pairs} pairs of runs left the comparison undecided. {advice}"
        return [{"code": "inconclusive", "text": text}]

    def lines(self) -> list[str]:
        """Return the sentences that say how the comparison was measured."""
        if self._question.second_reading:
            return [f"These are the trials of “{self.experiment.name}”, read another way."]
        how = "interleaved" if self.experiment.method == "turns" else "one after the other"
        because = (
            f", as {self.experiment.reason_to_run_separately}"
            if self.experiment.reason_to_run_separately
            else ""
        )
        return [
            f"Measured on {self._question.device}: {wording.count(len(self._baseline), 'pair')} of "
            f"runs, {how}{because}. Numbers in brackets are 95% intervals.",
            *(f"Caveat: {caveat['text']}" for caveat in self.caveats()),
        ]

    def answers(self) -> list[str]:
        """Return a sentence for each candidate variant, on how it compares with the baseline."""
        return [wording.sentence(row) for row in self.rows()]

    def table(self) -> pd.DataFrame:
        """Return a table with each variant's time."""
        return pd.DataFrame(
            {
                "variant": trials[0].arm,
                f"time per {self._unit}": wording.seconds(seconds_per(trials, self._unit)),
                "waiting for data": f"{wait_share(trials):.0%}",
                "first step": wording.seconds(_first_step_seconds(trials)),
            }
            for trials in [self._baseline, *self._candidates]
        )


def _imported(experiment: Experiment, arm: Arm) -> dict[str, str]:
    """Return a hash of each of the user's files that a variant imported, by path."""
    digests = dict(sorted(experiment.code(arm).items()))
    for change in arm.changes:
        digests = {change.shown_path(path): digest for path, digest in digests.items()}
    return digests


def _is_decided(estimate: statistics.Estimate, asked: Question) -> bool:
    """Say whether a variant's confidence interval is narrow enough to give a verdict.

    If the comparison has a threshold, the interval must lie wholly on one side of it.
    """
    if asked.threshold is not None:
        return estimate.outcome(asked.threshold) != "inconclusive"
    if asked.role == "fix" and estimate.outcome(1 - asked.precision) == "reproduced":
        return True  # whether it is slower or the same, it is no fix
    return estimate.verdict(asked.precision) != "inconclusive"


def _is_enough_alone(estimate: statistics.Estimate, asked: Question) -> bool:
    """Say whether one variant's result decides the comparison, whatever the other variants show."""
    if asked.threshold is not None:
        return estimate.outcome(asked.threshold) == "reproduced"
    wanted = {"fix": "faster", "analogue": "slower"}.get(asked.role)
    has_verdict = estimate.verdict(asked.precision) == wanted
    return has_verdict and _size_of_effect(estimate, asked) >= asked.precision


def _size_of_effect(estimate: statistics.Estimate, asked: Question) -> float:
    """Return the fraction of time that a fix saves, or that any other variant adds."""
    return 1 - estimate.time_ratio if asked.role == "fix" else estimate.time_ratio - 1


def _half_width_to_decide(estimate: statistics.Estimate, asked: Question) -> float:
    """Return the confidence interval's half-width, in log ratio, that would decide a comparison."""
    gap = abs(math.log(estimate.time_ratio / (asked.threshold or 1)))
    return max(gap, asked.precision / 2 if asked.threshold else asked.precision - gap)


def _natural_unit(arms: Sequence[Sequence[Trial]]) -> str:
    """Choose the unit to compare times in: "sample" if batch sizes differ, or else "step"."""
    if not all(trial.is_sized for arm in arms for trial in arm):
        return "step"
    sizes = [sum(t.size for t in arm) / sum(t.steps for t in arm) for arm in arms]
    differ = min(sizes) > 0 and max(sizes) > min(sizes) * (1 + SAME_SIZE_TOLERANCE)
    return "sample" if differ else "step"


def _first_step_seconds(trials: Sequence[Trial]) -> float:
    """Return the mean time of the trials' very first step."""
    firsts = [trial.warmup or trial.windows[0] for trial in trials]
    return sum(first.wait_seconds[0] + first.step_seconds[0] for first in firsts) / len(firsts)
