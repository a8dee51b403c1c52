"""A diagnosis from end to end: examine, screen, check, confirm and conclude."""

import pandas as pd

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.diagnose import conclusion, figures, screening
from slowbook.diagnose.checking import Checker, Chosen
from slowbook.diagnose.examination import Examination, examined
from slowbook.diagnose.fixing import Fixing
from slowbook.diagnose.outcome import Tried
from slowbook.errors import BadInput, WorkloadError
from slowbook.explain import finding, wording
from slowbook.explain.comparison import Comparison, Question
from slowbook.explain.results import Shown
from slowbook.measure.arm import Arm, check_arms
from slowbook.measure.planning import Plan
from slowbook.measure.stopping import Allowance

CONFIRMING_PAIRS, LEAST_CONFIRMING_SECONDS = 8, 35


class Diagnosis:
    """Call its stages in order. Each returns what it found, and keeps it for the next."""

    _fixing: Fixing

    def __init__(self, job: Arm) -> None:
        check_arms([job])
        self._job, (self._state, self._run) = job, active()
        self._examined: Examination | None = None
        self._screened = screening.Screened()
        self._chosen: Chosen | None = None
        self._confirmation: Comparison | None = None

    def examine(self, seconds: float | None = None) -> Examination:
        """Time the job for `seconds`, intervene in it, and predict the gain of each fix."""
        budget = self._run.budget
        self._seconds = seconds or min(max(5.0, budget / 60), budget / 12)
        self._examined = examined(self._job, self._seconds)
        conclusion.tell_early(self._job, self._examined)
        self._fixing = Fixing(self._job, self._examined.seen)
        self._screened, self._chosen, self._confirmation = screening.Screened(), None, None
        return self._examined

    def show_time(self) -> None:
        figures.show_time(self._examination)

    def screen(self) -> pd.DataFrame | None:
        """Switch each fix on and off in the running job. Return its predicted and its own gain."""
        fixes = self._examination.fixes
        self._screened = screening.screen(self._fixing, fixes, self._seconds)
        return self._gains().add_suffix(", times faster").round(2) if fixes else None

    def check(self) -> Shown | None:
        """Write the winners into the source, and keep those that leave the training as it is."""
        fixes = self._examination.fixes
        self._chosen = None
        if not self._screened.is_too_small:
            self._chosen = Checker(self._fixing, self._screened).choose(fixes)
        return self._chosen.checked if self._chosen else None

    def confirm(self) -> Comparison | None:
        """Measure the patched source against the original, on fresh pairs of processes."""
        self._confirmation = None
        if not self._chosen:
            return None
        fixing, fixes = self._fixing, self._chosen.fixes
        starting = self._chosen.checked.experiment.trials[0].startup_seconds
        (steps, warmup), allowed = fixing.amounts(fixes, starting), 0.8 * self._run.budget
        if not self._state.values.get("budget"):
            pair_seconds = 2 * (starting + (steps + warmup) * fixing.seen.whole)
            allowed = min(max(CONFIRMING_PAIRS * pair_seconds, LEAST_CONFIRMING_SECONDS), allowed)
        arm = fixing.arm(fixes)
        try:
            self._confirmation = self._compare(arm, allowed, steps, warmup)
        except WorkloadError as error:
            self._run.not_run(arm.label, f"The job failed: {screening.last_line(error)}")
        return self._confirmation

    def show_steps(self) -> None:
        figures.show_steps(self._examination, self._confirmation)

    def show_gains(self) -> None:
        if self._screened.results:
            figures.show_gains(self._gains())

    def conclude(self) -> Shown:
        """Save the finding, and the patch."""
        examination, tried = self._examination, None
        if self._chosen and self._confirmation:
            least_gain = self._state.values["precision"] / 100
            confirmed = bool(finding.fixes([self._confirmation], {}, least_gain))
            tried = Tried(self._fixing, self._screened, self._chosen, self._confirmation, confirmed)
        return conclusion.conclude(self._fixing, examination, self._screened, tried)

    @property
    def _examination(self) -> Examination:
        if self._examined is None:
            raise BadInput("The job has not been examined yet. Call examine() first.")
        return self._examined

    def _compare(self, arm: Arm, seconds: float, steps: int, warmup: int) -> Comparison:
        arms, values = (self._fixing.original, arm), self._state.values
        has_workers = self._fixing.seen.workers or any(
            (fix.outside or {}).get("num_workers")
            for fix in (self._chosen.fixes if self._chosen else ())
        )
        asked: dict = {"name": "the fix", "role": "fix", "unit": "step"}
        if not has_workers:
            amounts: dict = {"budget": seconds, "steps": steps, "warmup": warmup}
            return experiments.compare(*arms, limit=-values["precision"], **asked, **amounts)
        # Such arms nearly always fail the check for turns, which would cost six starts.
        precision, device = values["precision"] / 100, wording.device(self._state.device)
        question = Question(
            **asked,
            precision=precision,
            threshold=1 - precision,
            device=device,
            quick=values["quick"],
        )
        experiment = self._state.bench.whole_pairs(
            question.name,
            arms,
            Allowance(seconds, seconds, seconds),
            lambda so_far: Comparison(so_far, question).standing(),
            Plan(warmup, (steps, steps), 1),
            "a loader has workers",
        )
        return experiments.kept(Comparison(experiment, question))

    def _gains(self) -> pd.DataFrame:
        predicted = {fix.change: fix.predicted_time_ratio for fix in self._examination.fixes}
        screened = {change: each.time_ratio for change, each in self._screened.results.items()}
        ratios: dict[str, dict] = {"predicted": predicted, "screened": screened}
        if self._chosen and self._confirmation:
            name = "together" if len(self._chosen.fixes) > 1 else self._chosen.fixes[0].change
            predicted[name] = self._fixing.predicted(self._chosen.fixes)
            ratios["confirmed"] = {name: self._confirmation.rows()[0]["time_ratio"]}
        return 1 / pd.DataFrame(ratios, dtype=float)
