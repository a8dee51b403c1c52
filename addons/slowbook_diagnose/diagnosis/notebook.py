"""`Diagnosis`, through which a notebook runs a diagnosis stage by stage."""

import pandas as pd

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.errors import BadInput
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import TextResult
from slowbook.measure.arm import Arm, check_arms
from slowbook_diagnose.diagnosis.pipeline import PROFILING_RUN, Pipeline, profiling_seconds
from slowbook_diagnose.diagnosis.reporting import figures
from slowbook_diagnose.diagnosis.reporting.profiling_run import ProfilingRun
from slowbook_diagnose.profile.context import Context


class Diagnosis:
    """A diagnosis, run by calling its stages in order. Each returns what it found."""

    def __init__(self, job: Arm) -> None:
        check_arms([job])
        self._job, (self._state, self._run) = job, active()
        self._begun: Pipeline | None = None

    def examine(self, seconds: float | None = None) -> ProfilingRun:
        """Profile the job for `seconds`, and return its time breakdown and why it is slow."""
        experiments.check_amounts(seconds, None, None)
        state, run = self._state, self._run
        self._forget_earlier_diagnosis()
        messages: list[str] = []

        def tell_what_is_new(lines: list[str]) -> None:
            """Print the early results that have not been printed yet."""
            if new := [line for line in lines if line not in messages]:
                state.tell(new)
                messages.extend(new)

        context = Context(
            state.bench,
            precision=state.values["precision"] / 100,
            has_budget=bool(state.values.get("budget")),
            keep=experiments.keep_result,
            note=run.note,
            not_run=run.not_run,
            tell=tell_what_is_new,
        )
        seconds = seconds or profiling_seconds(run.budget)
        self._begun = Pipeline(context, self._job, seconds)
        return self._begun.profiling_run

    def show_time(self) -> None:
        """Plot a step's time by phase."""
        figures.show_time(self._pipeline.profiling_run)

    def screen(self) -> pd.DataFrame | None:
        """Run a quick A/B test of each proposed fix, and return a table of their speed-ups."""
        self._pipeline.screen()
        gains = self._gains()
        return gains.add_suffix(", times faster").round(2) if len(gains) else None

    def check(self) -> TextResult | None:
        """Run the job with the fixes that were faster, and keep those that train the same."""
        checks = [outcome.checked for outcome in self._pipeline.check()]
        lines = [line for check in checks for line in check.lines()]
        return TextResult(*lines) if checks[1:] else next(iter(checks), None)

    def confirm(self) -> Comparison | None:
        """Benchmark the patched job against the original, in fresh pairs of processes.

        Fixes that are only suggested are then measured on top of the patch. The first comparison is
        returned.
        """
        self._pipeline.confirm()
        return self._final_benchmark

    def show_steps(self) -> None:
        """Plot a few steps, with and without the patch."""
        figures.show_steps(self._pipeline.profiling_run, self._final_benchmark)

    def show_gains(self) -> None:
        """Plot each fix's measured speed-up."""
        if self._pipeline.quick_results.results:
            figures.show_gains(self._gains())

    def conclude(self) -> TextResult:
        """Save the diagnosis's result as the run's finding, along with its patch."""
        self._state.reopen()  # the patch is saved first, and must not go into a published run
        return self._run.conclude(**self._pipeline.finding())

    @property
    def _pipeline(self) -> Pipeline:
        """The diagnosis pipeline that `examine` started. Raises BadInput before that."""
        if self._begun is None:
            raise BadInput("The job has not been profiled yet. Call examine() first.")
        return self._begun

    @property
    def _final_benchmark(self) -> Comparison | None:
        """The first final benchmark, if there was one."""
        return next((outcome.comparison for outcome in self._pipeline.tried), None)

    def _forget_earlier_diagnosis(self) -> None:
        """Drop the results of an earlier diagnosis in this run, since the job may have changed."""
        state, names = self._state, list(self._state.results)
        if PROFILING_RUN in names:
            state.reopen()
            for name in names[names.index(PROFILING_RUN) :]:
                del state.results[name]
            for remarks in (state.notes, state.not_run, state.progress.spent):
                remarks.clear()

    def _gains(self) -> pd.DataFrame:
        """Return each fix's speed-up in the quick test and in the final benchmark."""
        results = self._pipeline.quick_results.results
        ratios = {
            "in a quick test": {change: result.time_ratio for change, result in results.items()}
        }
        for tried in self._pipeline.tried:
            first, *others = tried.chosen.fixes
            together = "together, suggested" if tried.has_risk else "together"
            name = together if others else first.change
            ratios.setdefault("confirmed", {})[name] = tried.comparison.rows()[0]["time_ratio"]
        return 1 / pd.DataFrame(ratios, dtype=float)
