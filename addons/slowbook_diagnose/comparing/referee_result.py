"""What `referee` returns: whether variants train the same, and a regression check's result."""

import pandas as pd

from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Result
from slowbook.measure.statistics import Estimate
from slowbook.records.findings import Caveat, ComparisonRow, Named
from slowbook_diagnose.comparing import regression_check, scope
from slowbook_diagnose.comparing.run_times import NOTABLE, EstimatedTimes, RunTimes
from slowbook_diagnose.training import verdicts
from slowbook_diagnose.training.inside.records import FULL_RUN
from slowbook_diagnose.training.verdicts import SameTraining


class RefereeResult(Result):
    """The result of `referee`: `is_same`, `gate`, and a frame of the whole runs' times.

    `times` and `doubts` are keyed by the candidate's label. A doubt is a reason why it cannot pass
    the regression check.
    """

    def __init__(
        self,
        checked: SameTraining,
        comparison: Comparison,
        times: dict[str, RunTimes],
        doubts: dict[str, str],
    ) -> None:
        super().__init__(checked.experiment)
        self._checked, self._comparison = checked, comparison
        self._times, self._doubts = times, doubts

    @property
    def is_same(self) -> bool:
        """Whether full runs have shown every candidate to train as the baseline does."""
        return all(judged.is_proven for judged in self._checked.judged)

    @property
    def gate(self) -> str | None:
        """The state of the regression check: "passed", "tripped" or "undecided".

        None with no limit.
        """
        rows = self._comparison.rows()
        if not (limit := rows[0].get("threshold")):
            return None
        outcomes = {ratio.outcome(limit) for row in rows for ratio in self._estimates(row)}
        if "reproduced" in outcomes:
            return "tripped"
        return "passed" if outcomes == {"not reproduced"} and not self._doubts else "undecided"

    def _estimates(self, row: ComparisonRow) -> list[Estimate]:
        """Return the time ratios on which a candidate's regression check is decided.

        If full runs were timed, only their ratio is used. Otherwise it is the steps' ratio, along
        with the estimate for the whole run if there is one.
        """
        steps = Estimate(row["time_ratio"], row["low"], row["high"])
        if (times := self._times.get(row["candidate"])) is None:
            return [steps]
        return [steps, times.estimate] if isinstance(times, EstimatedTimes) else [times.estimate]

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each candidate whose whole run was timed."""
        return pd.DataFrame(times.as_row() for times in self._times.values())

    @property
    def headline(self) -> str | None:
        """A headline on the whole run's time ratio, or None if it is near the steps' ratio."""
        sentence = self._headline_sentence()
        return sentence[0].lower() + sentence[1:] if sentence else None

    def _headline_sentence(self) -> str:
        """Describe the whole run's time ratio, or return "" if it is about that of the steps."""
        timed = self._times.values()
        if all(abs(t.estimate.time_ratio / t.row["time_ratio"] - 1) < NOTABLE for t in timed):
            return ""
        return max(timed, key=lambda times: times.estimate.time_ratio).sentence()

    def details(self) -> Named:
        """Return the training check's results and whole-run times, for the finding's `details`."""
        fields: Named = {"training": self._checked.checks(), "same_training": self.is_same}
        fields["whole_run"] = [times.as_row() for times in self._times.values()]
        return fields | ({"scope": self._scope()} if self.gate else {})

    def lines(self) -> list[str]:
        """Return the sentences on the whole run's time and on the training check."""
        runs = [f"{t.sentence()} {t.largest_other_change()}".strip() for t in self._times.values()]
        return [*runs, *self._checked.lines()]

    def conclusions(self) -> list[str]:
        """Return the sentences on run time and training, except the one used as the headline."""
        sentence = self._headline_sentence()
        rest = [line.removeprefix(sentence).strip() for line in self.lines()]
        return [line for line in rest if line]

    def markdown(self) -> str:
        """Return the whole run's time, the training check and the caveats as Markdown."""
        return "\n\n".join(
            map(regression_check.text, [*self.lines(), *(c["text"] for c in self.caveats())])
        )

    def caveats(self) -> list[Caveat]:
        """Return a caveat for each candidate that cannot pass the regression check."""
        return [
            Caveat(code="unreached", text=f"“{label}” cannot pass the regression check: {doubt}.")
            for label, doubt in self._doubts.items()
        ]

    def _scope(self) -> str:
        """Describe what the regression check timed, and what it left out."""
        experiment, judged = self._comparison.experiment, self._checked.judged
        timed = [self._times.get(pair.candidate) for pair in judged]
        if not all(timed):
            return scope.in_words(experiment)
        pairs = min(len(times.runs) for times in self._times.values())
        if not any(isinstance(times, EstimatedTimes) for times in timed):
            return scope.of_whole_command(experiment, pairs)
        shortened = next(
            (pair.changed for pair in judged if pair.kind != FULL_RUN), judged[0].changed
        )
        is_whole = all(times.is_length_known for times in self._times.values())
        return scope.in_words(experiment, verdicts.covered(shortened), is_whole)
