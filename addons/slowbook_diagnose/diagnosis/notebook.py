"""`Diagnosis`, through which a notebook runs a diagnosis stage by stage."""

import pandas as pd

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.errors import BadInput
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Shown
from slowbook.measure.arm import Arm, check_arms
from slowbook_diagnose.diagnosis.pipeline import EXAMINATION, Pipeline, stretch_seconds
from slowbook_diagnose.diagnosis.reporting import figures
from slowbook_diagnose.diagnosis.reporting.examination import Examination
from slowbook_diagnose.profile.context import Context


class Diagnosis:
    """A diagnosis, run by calling its stages in order. Each returns what it found."""

    def __init__(self, job: Arm) -> None:
        check_arms([job])
        self._job, (self._state, self._run) = job, active()
        self._begun: Pipeline | None = None

    def examine(self, seconds: float | None = None) -> Examination:
        """Profile the job for `seconds`, run the probes, and name its causes."""
        experiments.check_amounts(seconds, None, None)
        state, run = self._state, self._run
        self._forget_earlier_diagnosis()
        told: list[str] = []

        def tell_what_is_new(lines: list[str]) -> None:
            """Print the lines that have not been printed yet."""
            if new := [line for line in lines if line not in told]:
                state.tell(new)
                told.extend(new)

        context = Context(
            state.bench,
            precision=state.values["precision"] / 100,
            has_budget=bool(state.values.get("budget")),
            keep=experiments.kept,
            note=run.note,
            not_run=run.not_run,
            tell=tell_what_is_new,
        )
        seconds = seconds or stretch_seconds(run.budget)
        self._begun = Pipeline(context, self._job, seconds)
        return self._begun.examination

    def show_time(self) -> None:
        """Plot a step's time by phase."""
        figures.show_time(self._pipeline.examination)

    def screen(self) -> pd.DataFrame | None:
        """Run a quick A/B test of each fix in the running job, and return the gains."""
        self._pipeline.screen()
        gains = self._gains()
        return gains.add_suffix(", times faster").round(2) if len(gains) else None

    def check(self) -> Shown | None:
        """Write the fixes that gained into the source, and keep those that train the same."""
        checks = [each.checked for each in self._pipeline.check()]
        lines = [line for each in checks for line in each.lines()]
        return Shown(*lines) if checks[1:] else next(iter(checks), None)

    def confirm(self) -> Comparison | None:
        """Measure the patch against the original, on fresh pairs of processes.

        Suggestions are then measured on top of it. The first result is returned.
        """
        self._pipeline.confirm()
        return self._confirmation

    def show_steps(self) -> None:
        """Plot a few steps, with and without the patch."""
        figures.show_steps(self._pipeline.examination, self._confirmation)

    def show_gains(self) -> None:
        """Plot each fix's gain."""
        if self._pipeline.screened.results:
            figures.show_gains(self._gains())

    def conclude(self) -> Shown:
        """Save the finding, and the patch."""
        self._state.reopen()  # the patch is saved first, and must not go into a published run
        return self._run.conclude(**self._pipeline.finding())

    @property
    def _pipeline(self) -> Pipeline:
        """The diagnosis that `examine` began."""
        if self._begun is None:
            raise BadInput("The job has not been examined yet. Call examine() first.")
        return self._begun

    @property
    def _confirmation(self) -> Comparison | None:
        """The first final benchmark, if there was one."""
        return next((each.comparison for each in self._pipeline.tried), None)

    def _forget_earlier_diagnosis(self) -> None:
        """Drop the results of an earlier diagnosis in this run, since the job may have changed."""
        state, names = self._state, list(self._state.results)
        if EXAMINATION in names:
            state.reopen()
            for name in names[names.index(EXAMINATION) :]:
                del state.results[name]
            for remarks in (state.notes, state.not_run, state.progress.spent):
                remarks.clear()

    def _gains(self) -> pd.DataFrame:
        """Return each fix's speed-up in the quick test and in the final benchmark."""
        results = self._pipeline.screened.results
        ratios = {"in a quick test": {change: each.time_ratio for change, each in results.items()}}
        for tried in self._pipeline.tried:
            first, *others = tried.chosen.fixes
            name = "together" + ", suggested" * tried.has_risk if others else first.change
            ratios.setdefault("confirmed", {})[name] = tried.comparison.rows()[0]["time_ratio"]
        return 1 / pd.DataFrame(ratios, dtype=float)
