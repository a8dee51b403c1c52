"""Analyse a recording: its time breakdown, its causes and its operators."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from slowbook.explain import caveats
from slowbook.explain.passes import OPERATORS_SHOWN
from slowbook.explain.results import Result, TextResult
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.findings import Caveat, Named, OperatorRow
from slowbook_diagnose.causes.weighing import (
    arithmetic_share,
    breakdown_in_words,
    find_causes,
    with_compute_verdict,
)
from slowbook_diagnose.profile import rows, storage
from slowbook_diagnose.profile.inside.recording import Recording
from slowbook_diagnose.profile.measurements import Measurements, least_waiting
from slowbook_diagnose.training.inside.outline import STARTUP
from slowbook_diagnose.training.inside.records import TrainingRun


def analyse(path: str | os.PathLike[str]) -> "Analysis":
    """Analyse a saved diagnosis again, and return why its job is slow, without running the job.

    `path` is the run's folder or its recording.json.
    """
    return Analysis(storage.load(Path(path)))


class Analysis(TextResult):
    """Why a profiled job is slow: its `causes`, summary numbers in `facts`, and operator times."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self.measured = least_waiting(recordings)
        self.found, failed_rules = find_causes(self.measured)
        if any(cause.kind == "growth" and cause.share for cause in self.found):
            self.measured.whole_run = None  # the timed steps do not show what later ones take
            self.found, failed_rules = find_causes(self.measured)
        self.left_out = {
            n: why for recording in recordings for n, why in recording.left_out.items()
        }
        self.left_out |= failed_rules
        self.causes = [cause.as_row() for cause in with_compute_verdict(self.measured, self.found)]
        self.facts = _facts(self.measured)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each operator. Its `seconds` is the longer of its host and device times."""
        return pd.DataFrame(
            {"seconds": max(operator.host_seconds, operator.device_seconds)} | operator._asdict()
            for operator in self.measured.operators
        )

    @property
    def steps(self) -> pd.DataFrame:
        """A row for each timed step."""
        names = {name: f"{name}_seconds" for name in ("wait", "step", "validation", "checkpoint")}
        steps = pd.DataFrame(self.measured.recording.steps)
        return steps[["start", "epoch", "size", *names]].rename(columns=names)

    def gained(self) -> list[OperatorRow]:
        """Return the operators that take longest, for the finding's `operators`."""
        frame = self.frame
        top = frame.nlargest(OPERATORS_SHOWN, "seconds") if len(frame) else frame
        return [{"name": row.name, "added_seconds": row.seconds} for row in top.itertuples()]

    def lines(self) -> list[str]:
        """Return the time breakdown as lines of text."""
        return breakdown_in_words(self.measured).splitlines()

    def table(self) -> pd.DataFrame | None:
        """Return a table of the causes of slowness, each with its share of the steps' time."""
        causes = with_compute_verdict(self.measured, self.found)
        rows = [{**cause.as_row(), "share": f"{cause.share:.0%}"} for cause in causes]
        return pd.DataFrame(rows) if rows else None


class ProfilingRun(Analysis, Result):
    """The analysis of a job that has just been recorded."""

    def __init__(
        self,
        recordings: Sequence[Recording],
        experiment: Experiment,
        run: TrainingRun,
        checked: Sequence[Trial] = (),
    ) -> None:
        super().__init__(recordings)
        self.facts["checked_by"] = {"run": run.kind, "steps": run.steps, "ending": run.ending}
        self.experiment, self.run, self._checked = experiment, run, tuple(checked)

    def caveats(self) -> list[Caveat]:
        """Return the caveats of the profiling run."""
        return caveats.of_experiment(self.experiment, self._checked)


def _facts(measured: Measurements) -> Named:
    """Return summary numbers for a profiled job, such as its step, epoch and start-up times.

    They go into the finding's `details`.
    """
    recording, loader = measured.recording, None
    if recording.loader:
        loader = recording.loader._asdict() | {
            "made_at": measured.made_at and str(measured.made_at)
        }
    return {
        "epoch_steps": recording.epoch_steps,
        "batches_a_step": recording.batches_a_step,
        "loader": loader,
        "steps_timed": len(recording.steps),
        "step_seconds": measured.total,
        "startup_seconds": (measured.whole_run or {}).get(STARTUP)
        or recording.first.wait + recording.first.step + recording.first.validation,
        "validation_seconds": sum(step.validation for step in recording.warmup + recording.steps),
        "checkpoint_seconds": sum(step.checkpoint for step in recording.warmup + recording.steps),
        "marked_by": recording.marked_by,
        "whole_step_seconds": measured.whole,
        "epoch_seconds": recording.epoch_steps and recording.epoch_steps * measured.whole,
        "arithmetic_share": arithmetic_share(measured),
        "ranks": rows.ranks(measured),
        "whole_run": rows.whole_run(measured),
    }
