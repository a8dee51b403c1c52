"""Arms compared over their whole runs: the ratio of their times, the gate, and the training."""

import math
import statistics

import pandas as pd

from slowbook.explain import gate, scope, training, whole_run, wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Result
from slowbook.explain.training import SameTraining
from slowbook.measure.statistics import FEWEST_PAIRS, Estimate
from slowbook.records.findings import Caveat, ComparisonRow, Named
from slowbook.records.outline import END, STEPS, Outline

ONE_TIMING = 0.3  # how far off a part may be that was timed only once or twice
NOTABLE = 0.05  # between the ratio of the steps and that of the run, for the headline


class RunPair:
    """The steps' ratio comes from the paired trials, and all the rest from rehearsals."""

    def __init__(
        self, row: ComparisonRow, reached: int, step_seconds: tuple[float, float], candidates: int
    ) -> None:
        self.row, self._reached, self._candidates = row, reached, candidates
        self._step_seconds = step_seconds[0]
        # Where the row is by the sample, the candidate's step may hold more of them.
        by_unit = row["candidate_seconds"] / row["baseline_seconds"]
        self._size_ratio = step_seconds[1] / step_seconds[0] / by_unit
        self.use_steps(row)
        self.outlines: list[tuple[Outline, Outline]] = []
        self.deferred_seconds = 0.0

    def use_steps(self, row: ComparisonRow) -> None:
        self._steps = Estimate(row["time_ratio"], row["low"], row["high"])

    def add(self, baseline: Outline, candidate: Outline) -> None:
        self.outlines.append((baseline, candidate))

    @property
    def count(self) -> int:
        return len(self.outlines)

    @property
    def parts(self) -> tuple[whole_run.Seconds, whole_run.Seconds]:
        pairs = self._each(self._steps.time_ratio)
        first, second = (
            {kind: statistics.fmean(pair[n][kind] for pair in pairs) for kind in whole_run.NAMES}
            for n in (0, 1)
        )
        return first, second

    @property
    def estimate(self) -> Estimate:
        steps = self._steps
        if steps.low is None or steps.high is None:
            return Estimate(self._ratio(steps.time_ratio))
        low, high = self._ratio(steps.low) - self._margin, self._ratio(steps.high) + self._margin
        return Estimate(self._ratio(steps.time_ratio), max(low, 0.01), high)

    @property
    def rests_on_the_rest(self) -> bool:
        """Whether the parts other than steps are known too poorly to decide it."""
        limit, estimate = self.row.get("threshold") or 1.0, self.estimate
        if estimate.low is None or estimate.outcome(limit) != "inconclusive":
            return False
        is_asked = self.row.get("threshold") or self._steps.outcome(1) != "inconclusive"
        return bool(is_asked) and self._margin > abs(estimate.time_ratio - limit) / 4 + 0.005

    @property
    def deciding_step_ratio(self) -> float | None:
        """The steps' ratio that would put the run at a gate's limit, if theirs may be that."""
        limit, steps = self.row.get("threshold"), self._steps
        if (
            not limit
            or self.estimate.outcome(limit) != "inconclusive"
            or steps.outcome(limit) == "inconclusive"
        ):
            return None
        ratio = 1 + (limit - self._ratio(1)) / (self._ratio(2) - self._ratio(1))
        return (
            ratio if ratio > 0.01 and steps.low and steps.outcome(ratio) == "inconclusive" else None
        )

    @property
    def _margin(self) -> float:
        """Half the interval of what is not a step, as a share of the baseline's run."""
        from scipy.stats import t

        pairs, before = self._each(self._steps.time_ratio), sum(self.parts[0].values())
        if self.count < FEWEST_PAIRS:
            rests = (sum(parts.values()) - parts[STEPS] for parts in self.parts)
            return ONE_TIMING * max(rests) / before
        added = [sum(theirs.values()) - sum(ours.values()) for ours, theirs in pairs]
        error = statistics.stdev(added) / math.sqrt(self.count)
        return float(t.isf(0.025 / self._candidates, self.count - 1)) * error / before

    def _ratio(self, step_ratio: float) -> float:
        totals = [[sum(each.values()) for each in pair] for pair in self._each(step_ratio)]
        return sum(theirs for _, theirs in totals) / sum(ours for ours, _ in totals)

    def _each(self, step_ratio: float) -> list[tuple[whole_run.Seconds, whole_run.Seconds]]:
        found = []
        for baseline, candidate in self.outlines:
            seconds = self._step_seconds * self._size_ratio * self._steps.time_ratio
            theirs = whole_run.estimated(candidate, seconds, self._reached)
            theirs[STEPS] *= step_ratio / self._steps.time_ratio
            theirs[END] += self.deferred_seconds
            found.append((whole_run.estimated(baseline, self._step_seconds, self._reached), theirs))
        return found


class Ruling(Result):
    """`is_same`, `gate`, and a frame with a row for each candidate's whole run."""

    def __init__(self, checked: SameTraining, comparison: Comparison, pairs: list[RunPair]) -> None:
        super().__init__(checked.experiment)
        self._checked, self._comparison = checked, comparison
        self._pairs = {pair.row["candidate"]: pair for pair in pairs}

    @property
    def is_same(self) -> bool:
        """Whether every candidate was checked to its end, and trains as the baseline does."""
        return all(each["same_outputs"] and each["is_whole"] for each in self._checked.checks())

    @property
    def gate(self) -> str | None:
        rows, outcomes = self._comparison.rows(), set()
        if not (limit := rows[0].get("threshold")):
            return None
        for row, judged in zip(rows, self._checked.judged, strict=True):
            pair = self._pairs.get(row["candidate"])
            estimate = (
                pair.estimate if pair else Estimate(row["time_ratio"], row["low"], row["high"])
            )
            outcomes.add(estimate.outcome(limit))
            if judged.changed_unreached or (judged.original.is_whole and not judged.is_whole):
                outcomes.add("inconclusive")
        if "reproduced" in outcomes:
            return "tripped"
        return "passed" if outcomes == {"not reproduced"} else "undecided"

    @property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(map(_as_row, self._pairs.values()))

    @property
    def headline(self) -> str | None:
        """The whole run's ratio leads, where it is not that of the steps."""
        pairs = [
            p
            for p in self._pairs.values()
            if abs(p.estimate.time_ratio / p.row["time_ratio"] - 1) > NOTABLE
        ]
        if not pairs:
            return None
        said = _sentence(max(self._pairs.values(), key=lambda pair: pair.estimate.time_ratio))
        return said[0].lower() + said[1:]

    def details(self) -> Named:
        found: Named = {"training": self._checked.checks(), "same_training": self.is_same}
        found["whole_run"] = list(map(_as_row, self._pairs.values()))
        return found | ({"scope": self._scope()} if self.gate else {})

    def lines(self) -> list[str]:
        runs = [f"{_sentence(pair)} {_moved(pair)}".strip() for pair in self._pairs.values()]
        return [*runs, *self._checked.lines()]

    def markdown(self) -> str:
        return "\n\n".join(map(gate.text, self.lines()))

    def caveats(self) -> list[Caveat]:
        return [
            Caveat(code="unreached", text=training.in_words(check))
            for check, judged in zip(self._checked.checks(), self._checked.judged, strict=True)
            if self.gate and judged.changed_unreached and check["same_outputs"] is None
        ]

    def _scope(self) -> str:
        judged, experiment = self._checked.judged, self._comparison.experiment
        if len(self._pairs) < len(judged):
            rehearsals = (r for each in judged for r in (each.original, each.changed))
            why = next(
                filter(None, (training.not_covered(r) for r in rehearsals if not r.is_whole)), ""
            )
            return f"{scope.in_words(experiment)} {why}".strip()
        went = training.covered(judged[0].changed)
        unreached = [str(branch.where) for each in judged for branch in each.unreached]
        return scope.in_words(experiment, went, list(dict.fromkeys(unreached)))


def _as_row(pair: RunPair) -> Named:
    estimate, (ours, theirs) = pair.estimate, pair.parts
    return {
        "baseline": pair.row["baseline"],
        "candidate": pair.row["candidate"],
        "time_ratio": estimate.time_ratio,
        "low": estimate.low,
        "high": estimate.high,
        "baseline_seconds": sum(ours.values()),
        "candidate_seconds": sum(theirs.values()),
        "baseline_parts": ours,
        "candidate_parts": theirs,
        "rehearsals": pair.count,
    }


def _sentence(pair: RunPair) -> str:
    row, estimate = pair.row, pair.estimate
    ratio = wording.ratio_with_interval(
        {"time_ratio": estimate.time_ratio, "low": estimate.low, "high": estimate.high}
    )
    before, after = (whole_run.rough(sum(each.values())) for each in pair.parts)
    times = "" if pair.outlines[0][0].is_endless else f", about {after} for {before}"
    return (
        f"Over the whole run, “{row['candidate']}” takes {ratio} the time of “{row['baseline']}”"
        f"{times}; over the timed steps, {wording.ratio(row['time_ratio'])}×."
    )


def _moved(pair: RunPair) -> str:
    """Name the part that changes most, unless that is the timed steps."""
    ours, theirs = pair.parts
    added = {kind: theirs[kind] - seconds for kind, seconds in ours.items()}
    added[STEPS] = theirs[STEPS] - ours[STEPS] * pair.row["time_ratio"]
    kind = max(added, key=lambda each: abs(added[each]))
    if abs(added[kind]) < NOTABLE * sum(ours.values()) + ONE_TIMING * min(
        ours[kind], theirs[kind]
    ) * (kind != STEPS):
        return ""
    parts = [part for part in pair.outlines[0][added[kind] > 0].parts if part.kind == kind]
    where = max(parts, key=lambda part: part.seconds).where if parts else None
    name = "later steps" if kind == STEPS else whole_run.NAMES[kind]
    change = f"from {whole_run.rough(ours[kind])} to {whole_run.rough(theirs[kind])}"
    return f"The largest other change is in {name}{f', at {where}' if where else ''}: {change}."
