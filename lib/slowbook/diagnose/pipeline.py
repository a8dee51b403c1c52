"""A diagnosis from end to end: examine, screen, check, confirm and conclude."""

import pandas as pd

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.diagnose import conclusion, figures, screening
from slowbook.diagnose.cause import Candidate
from slowbook.diagnose.checking import Checker, Chosen
from slowbook.diagnose.examination import EXAMINATION, Examination, examined
from slowbook.diagnose.fixing import Fixing
from slowbook.diagnose.outcome import Tried
from slowbook.errors import BadInput, WorkloadError
from slowbook.explain import finding, wording
from slowbook.explain.comparison import Comparison, Question
from slowbook.explain.results import Shown
from slowbook.measure.arm import Arm, check_arms
from slowbook.measure.planning import Plan
from slowbook.measure.stopping import Allowance

CONFIRMING_PAIRS, FEWEST_CONFIRMING_PAIRS, LEAST_CONFIRMING_SECONDS = 8, 4, 35


class Diagnosis:
    """Call its stages in order. Each returns what it found, and keeps it for the next."""

    _fixing: Fixing

    def __init__(self, job: Arm) -> None:
        check_arms([job])
        self._job, (self._state, self._run) = job, active()
        self._examined: Examination | None = None
        self._screened = screening.Screened()
        self._chosen: list[Chosen] = []  # those for the patch, and then those that have a risk
        self._tried: list[Tried] = []

    def examine(self, seconds: float | None = None) -> Examination:
        """Time the job for `seconds`, intervene in it, and predict the gain of each fix."""
        budget = self._run.budget
        self._seconds = seconds or min(max(5.0, budget / 60), budget / 12)
        self._forget_earlier_diagnosis()
        self._examined = examined(self._job, self._seconds)
        conclusion.tell_early(self._job, self._examined)
        job = self._job.but(self._job.label)
        job.span = self._examined.experiment.spans[job.label]
        self._fixing = Fixing(job, self._examined.seen)
        self._screened, self._chosen, self._tried = screening.Screened(), [], []
        return self._examined

    def show_time(self) -> None:
        figures.show_time(self._examination)

    def screen(self) -> pd.DataFrame | None:
        """Switch each fix on and off in the running job. Return its predicted and its own gain."""
        fixes = self._examination.fixes
        self._screened = screening.screen(self._fixing, fixes, self._seconds)
        return self._gains().add_suffix(", times faster").round(2) if fixes else None

    def check(self) -> Shown | None:
        """Write the winners into the source, and keep those whose first steps train the same."""
        checker, self._chosen = Checker(self._fixing, self._screened), []
        for risky in (False, True):
            winners = self._screened.worth_confirming(risky)
            earlier = [fix for each in self._chosen for fix in each.fixes]
            self._chosen += filter(
                None, [checker.choose(winners, self._examination.fixes, earlier)]
            )
        lines = [line for each in self._chosen for line in each.checked.lines()]
        return Shown(*lines) if self._chosen[1:] else next((c.checked for c in self._chosen), None)

    def confirm(self) -> Comparison | None:
        """Measure the patch against the original, on fresh pairs of processes.

        Fixes that have a risk are then measured on top of it. The first result is returned.
        """
        self._tried = []
        for chosen in self._chosen:
            earlier = [fix for each in self._tried if each.confirmed for fix in each.chosen.fixes]
            try:
                comparison = self._compare(chosen, earlier)
            except WorkloadError as error:
                names = "; ".join(fix.change for fix in chosen.fixes)
                self._run.not_run(names, f"The job failed: {screening.last_line(error)}")
                continue
            confirmed = bool(finding.fixes([comparison], {}, self._state.values["precision"] / 100))
            tried = Tried(
                self._fixing, self._screened, chosen, comparison, confirmed, bool(earlier)
            )
            self._tried.append(tried)
        return self._tried[0].comparison if self._tried else None

    def show_steps(self) -> None:
        figures.show_steps(self._examination, self._tried[0].comparison if self._tried else None)

    def show_gains(self) -> None:
        if self._screened.results:
            figures.show_gains(self._gains())

    def conclude(self) -> Shown:
        """Save the finding, and the patch."""
        return conclusion.conclude(self._fixing, self._examination, self._screened, self._tried)

    @property
    def _examination(self) -> Examination:
        if self._examined is None:
            raise BadInput("The job has not been examined yet. Call examine() first.")
        return self._examined

    def _forget_earlier_diagnosis(self) -> None:
        """Its fixes were for the job as it was then."""
        state, names = self._state, list(self._state.results)
        if EXAMINATION in names:
            state.reopen()
            for name in names[names.index(EXAMINATION) :]:
                del state.results[name]
            for remarks in (state.notes, state.not_run, state.progress.spent):
                remarks.clear()

    def _compare(self, chosen: Chosen, earlier: list[Candidate]) -> Comparison:
        fixing, fixes, values = self._fixing, [*earlier, *chosen.fixes], self._state.values
        starting = chosen.checked.experiment.trials[0].startup_seconds
        steps, warmup = fixing.amounts(fixes, starting)
        seconds = 0.8 * self._run.budget / len(self._chosen)
        if not values.get("budget"):
            pair_seconds = 2 * (starting + (steps + warmup) * fixing.seen.whole)
            seconds = min(max(CONFIRMING_PAIRS * pair_seconds, LEAST_CONFIRMING_SECONDS), seconds)
            # A job that is slow to start goes beyond the usual time, or it would get no interval.
            most = self._run.ceiling / 2 / len(self._chosen)
            seconds = max(seconds, min(FEWEST_CONFIRMING_PAIRS * pair_seconds, most))
        arms = fixing.arm(earlier), fixing.arm(fixes)
        if earlier:  # its gain is then not that of all the fixes together
            arms[1].label = "; ".join(fix.change for fix in chosen.fixes) + ", on top of the patch"
        has_workers = fixing.seen.workers or any(
            (fix.outside or {}).get("num_workers") for fix in fixes
        )
        name = "the fix that has a risk" if chosen.fixes[0].risk else "the fix"
        asked: dict = {"name": name, "role": "fix", "unit": "step"}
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
        for tried in self._tried:
            fixes = tried.chosen.fixes
            name = (
                fixes[0].change
                if len(fixes) == 1
                else "together" + ", with a risk" * tried.has_risk
            )
            predicted[name] = tried.predicted
            ratios.setdefault("confirmed", {})[name] = tried.comparison.rows()[0]["time_ratio"]
        return 1 / pd.DataFrame(ratios, dtype=float)
