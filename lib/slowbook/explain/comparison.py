"""Paired trials as ratios, intervals and verdicts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from slowbook.explain import caveats, wording
from slowbook.explain.results import Result, seconds_per, wait_share
from slowbook.measure import statistics
from slowbook.measure.progress import duration
from slowbook.measure.records import Experiment, Trial
from slowbook.store import Json

SAME_SIZE_TOLERANCE = 0.005


@dataclass(frozen=True)
class Question:
    """What a comparison is for, and how it is to be read."""

    name: str
    role: str = "user"
    about: str = ""
    unit: str | None = None
    precision: float = 0.01
    threshold: float | None = None
    device: str = ""
    quick: bool = False


class Comparison(Result):
    def __init__(
        self,
        experiment: Experiment,
        question: Question,
        keep: Callable[[str, Result], None] = lambda name, result: None,
    ) -> None:
        super().__init__(experiment)
        self._question, self._keep = question, keep
        self._baseline, *self._candidates = [experiment.counted(arm) for arm in experiment.arms]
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
        """One row a candidate, with the fields of a finding's `comparisons`."""
        return pd.DataFrame(self._rows())

    @property
    def gate(self) -> str | None:
        """Given a limit: "passed", "tripped" if any candidate is past it, or "undecided"."""
        limit = self._question.threshold
        if limit is None:
            return None
        outcomes = {estimate.outcome(limit) for estimate in self._estimates}
        if "reproduced" in outcomes:
            return "tripped"
        return "passed" if outcomes == {"not reproduced"} else "undecided"

    def per(self, unit: str) -> "Comparison":
        """Read the same trials per `unit`, the thing that the workload's `size` counts."""
        name = f"{self._question.name} per {unit}"
        question = replace(self._question, name=name, unit=unit, threshold=None)
        again = Comparison(self._experiment, question, self._keep)
        self._keep(name, again)
        return again

    def _settled(self) -> bool:
        asked = self._question
        if asked.role != "reported" and asked.threshold:  # a gate needs no more than its answer
            return self.gate != "undecided"
        return all(each.settled(asked.precision, asked.threshold) for each in self._estimates)

    def _rows(self) -> list[Json]:
        asked, rows = self._question, []
        for candidate, estimate in zip(self._candidates, self._estimates, strict=True):
            label, verdict = candidate[0].arm, estimate.verdict(asked.precision)
            rows.append(
                {
                    "id": asked.name if len(self._candidates) == 1 else f"{asked.name}: {label}",
                    "role": asked.role,
                    "about": asked.about,
                    "baseline": self._baseline[0].arm,
                    "candidate": label,
                    "method": self._experiment.method,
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
                }
            )
        return rows

    def _caveats(self) -> list[Json]:
        found = caveats.of_experiment(self._experiment)
        for row, candidate in zip(self._rows(), self._candidates, strict=True):
            found += caveats.of_pair(row, self._baseline, candidate, self._question.precision)
        if not self._question.quick:
            found += self._unsettled()
        return [caveat for index, caveat in enumerate(found) if caveat not in found[:index]]

    def _unsettled(self) -> list[Json]:
        """Say how much measuring would give an interval, or a verdict."""
        asked, pairs = self._question, len(self._baseline)
        spent = pairs * self._experiment.seconds_per_round
        if self._estimates[0].low is None:
            needed = statistics.looks(len(self._candidates))[0]
            text = (
                f"The budget ended after {pairs} of the {needed} pairs that an interval needs. "
                f"They would take about {duration(spent * needed / pairs)}: raise the budget."
            )
            return [{"code": "no_interval", "text": text}]
        return [
            {
                "code": "inconclusive",
                "text": f"{pairs} pairs left “{trials[0].arm}” undecided. About "
                f"{duration(spent * max(factor, 2))} might settle it, or a quieter machine.",
            }
            for trials, estimate in zip(self._candidates, self._estimates, strict=True)
            if (factor := _more_needed(estimate, asked))
        ]

    def _lines(self) -> list[str]:
        rows = self._rows()
        how = "taking turns" if self._experiment.method == "turns" else "in whole runs"
        because = f", as {self._experiment.why_whole}" if self._experiment.why_whole else ""
        return [
            *(f"{wording.takes(row)}: {wording.verdict(row)}." for row in rows),
            f"Measured on {self._question.device}: {rows[0]['pairs']} pair(s) of processes "
            f"{how}{because}. Intervals are 95%.",
            *(f"Caveat: {caveat['text']}" for caveat in self._caveats()),
        ]

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "arm": trials[0].arm,
                f"time per {self._unit}": wording.seconds(seconds_per(trials, self._unit)),
                "waiting for data": f"{wait_share(trials):.0%}",
                "first step": wording.seconds(_first_step_seconds(trials)),
            }
            for trials in [self._baseline, *self._candidates]
        )


def _more_needed(estimate: statistics.Estimate, asked: Question) -> float:
    """Return how many times the measuring would decide it, or 0 if it is decided."""
    if asked.threshold is not None:
        decided = estimate.outcome(asked.threshold) != "inconclusive"
    else:
        decided = estimate.verdict(asked.precision) != "inconclusive"
    gap = abs(math.log(estimate.time_ratio / (asked.threshold or 1)))
    # An interval narrows with the square root of the time.
    return 0.0 if decided else (estimate.half_width() / max(gap, asked.precision / 2)) ** 2


def _natural_unit(arms: Sequence[Sequence[Trial]]) -> str:
    sizes = [sum(t.total("size") for t in arm) / sum(t.steps for t in arm) for arm in arms]
    differ = min(sizes) > 0 and max(sizes) > min(sizes) * (1 + SAME_SIZE_TOLERANCE)
    return "sample" if differ else "step"


def _first_step_seconds(trials: Sequence[Trial]) -> float:
    firsts = [trial.warmup or trial.windows[0] for trial in trials]
    return sum(first["wait_seconds"][0] + first["step_seconds"][0] for first in firsts) / len(
        firsts
    )
