"""The ratio of two variants' times beyond their steps: of the whole command, or of an epoch."""

import math
import statistics

from slowbook.explain import wording
from slowbook.measure.statistics import ALPHA_PER_LOOK, FEWEST_PAIRS, Estimate, estimate
from slowbook.quantities import rough
from slowbook.records.findings import ComparisonRow, Named
from slowbook_diagnose.training import whole_run
from slowbook_diagnose.training.inside.outline import STEPS, Outline
from slowbook_diagnose.training.inside.records import TrainingRun

NOTABLE = 0.05  # of the baseline's time, by which a part must change to be named
STEPS_SHOWN = 1000  # of a job that has neither a known length nor epochs


class RunTimes:
    """Pairs of full runs, timed from the script's first line to its last."""

    def __init__(self, row: ComparisonRow, candidates: int) -> None:
        self.row, self._candidates = row, candidates
        self.runs: list[tuple[TrainingRun, TrainingRun]] = []
        self._parts: list[tuple[whole_run.Seconds, whole_run.Seconds]] = []
        self.covers, self.is_length_known = "the whole command", True

    def add(self, baseline: TrainingRun, candidate: TrainingRun) -> None:
        """Record one full run of the baseline and one of the candidate, as a timed pair."""
        self.runs.append((baseline, candidate))
        self._parts.append((_full_parts(baseline), _full_parts(candidate)))

    @property
    def estimate(self) -> Estimate:
        """The candidate's time for the whole command over the baseline's, with its interval."""
        baseline, candidate = ([pair[n].seconds for pair in self.runs] for n in (0, 1))
        result = estimate(baseline, candidate, self._candidates)
        if result.low and not all(run.reached_end for _, run in self.runs):
            return Estimate(result.time_ratio, result.low)  # it was stopped, so it has no upper end
        return result

    @property
    def parts(self) -> list[whole_run.Seconds]:
        """The mean seconds in start-up, steps, validation and so on: baseline, then candidate."""
        return [
            {k: statistics.fmean(pair[n][k] for pair in self._parts) for k in whole_run.NAMES}
            for n in (0, 1)
        ]

    def as_row(self) -> Named:
        """Return both variants' whole-run times and their ratio, for `details.whole_run`."""
        result, (ours, theirs) = self.estimate, self.parts
        return {
            "baseline": self.row["baseline"],
            "candidate": self.row["candidate"],
            "covers": self.covers,
            "time_ratio": result.time_ratio,
            "low": result.low,
            "high": result.high,
            "baseline_seconds": sum(ours.values()),
            "candidate_seconds": sum(theirs.values()),
            "baseline_parts": ours,
            "candidate_parts": theirs,
            "pairs": len(self.runs),
        }

    def sentence(self) -> str:
        """Return a sentence with the candidate's time ratio over the whole run and the steps."""
        result, row = self.estimate, self.row
        before, after = (rough(sum(parts.values())) for parts in self.parts)
        ratio = wording.ratio_with_interval(
            {"time_ratio": result.time_ratio, "low": result.low, "high": result.high}
            if result.high
            else {"time_ratio": result.time_ratio, "low": None, "high": None}
        )
        if result.low and not result.high:
            ratio, after = f"at least {wording.ratio(result.low)}×", f"it was stopped after {after}"
        return (
            f"Over {self.covers}, “{row['candidate']}” takes {ratio} the time of "
            f"“{row['baseline']}”: {after}, against {before}. Its timed steps take "
            f"{wording.ratio(row['time_ratio'])}× the time."
        )

    def largest_other_change(self) -> str:
        """Return a sentence on the non-step part of the run, such as start-up, that changed most.

        Return an empty string if the change is small.
        """
        ours, theirs = self.parts
        kind = max(ours.keys() - {STEPS}, key=lambda kind: abs(theirs[kind] - ours[kind]))
        if abs(theirs[kind] - ours[kind]) < NOTABLE * sum(ours.values()) + 0.2 * ours[kind]:
            return ""
        change = f"from {rough(ours[kind])} to {rough(theirs[kind])}"
        return f"Beside the steps, the largest change is in {whole_run.NAMES[kind]}: {change}."


class EstimatedTimes(RunTimes):
    """Estimates a long run's time: the steps from the paired trials, the rest from short runs."""

    def __init__(
        self,
        row: ComparisonRow,
        candidates: int,
        step_seconds: tuple[float, float],
        epoch_steps: tuple[int | None, int | None],
        reached: int,
        is_length_known: bool,
    ) -> None:
        super().__init__(row, candidates)
        # If the comparison is per sample, the candidate's step may hold more samples.
        size = (
            step_seconds[1] / step_seconds[0] / (row["candidate_seconds"] / row["baseline_seconds"])
        )
        self._step_seconds = step_seconds[0], step_seconds[0] * size * row["time_ratio"]
        self._reached, self.is_length_known = reached, is_length_known
        self._steps: tuple[float, float] = STEPS_SHOWN, STEPS_SHOWN / size
        self.covers = f"{STEPS_SHOWN:,} steps with their validation and checkpoints"
        if is_length_known:
            self.covers = "the whole run, as estimated from dry runs"
        elif epoch_steps[0] and epoch_steps[1]:
            self._steps, self.covers = (epoch_steps[0], epoch_steps[1]), "an epoch"

    def add(self, baseline: TrainingRun, candidate: TrainingRun) -> None:
        """Add a pair of short runs, if both can be scaled to the length being estimated."""
        ours, theirs = (
            whole_run.outline_of(r, self.is_length_known) for r in (baseline, candidate)
        )
        if ours and theirs:
            self.runs.append((baseline, candidate))
            self._parts.append((self._scaled(ours, 0), self._scaled(theirs, 1)))

    def _scaled(self, outline: Outline, arm: int) -> whole_run.Seconds:
        """Extrapolate a short run's time breakdown to the whole run, an epoch or 1,000 steps."""
        outline = outline._replace(parts=[part for part in outline.parts if part.kind != STEPS])
        parts = whole_run.estimated(outline, self._step_seconds[arm], self._reached)
        scale = 1 if self.is_length_known else self._steps[arm] / outline.steps
        return {kind: scale * seconds for kind, seconds in parts.items()}

    @property
    def estimate(self) -> Estimate:
        """The estimated candidate-to-baseline time ratio of the long run.

        Its interval covers the error in both the steps and the other parts, such as validation.
        """
        from scipy.stats import t

        row, (ours, theirs) = self.row, self.parts
        before, count = sum(ours.values()), len(self._parts)
        ratio = sum(theirs.values()) / before
        if row["low"] is None or row["high"] is None or count < FEWEST_PAIRS:
            return Estimate(ratio)
        added = [sum(second.values()) - sum(first.values()) for first, second in self._parts]
        error = statistics.stdev(added) / math.sqrt(count) / before
        margin = float(t.isf(ALPHA_PER_LOOK / self._candidates / 2, count - 1)) * error
        below, above = (
            theirs[STEPS] / before * abs(end / row["time_ratio"] - 1) + margin
            for end in (row["low"], row["high"])
        )
        return Estimate(ratio, max(ratio - below, 0.01), ratio + above)


def _full_parts(run: TrainingRun) -> whole_run.Seconds:
    """Return the seconds that a full run spent in start-up, steps, validation and so on."""
    outline = whole_run.outline_of(run._replace(ending="finished"))
    if outline is None:
        return dict.fromkeys(whole_run.NAMES, 0.0) | {STEPS: run.seconds}
    return whole_run.estimated(outline, 0.0, 0)
