"""Check that variants train like a baseline, on the longest kind of run that fits the time."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from slowbook import redaction
from slowbook.errors import WorkloadError, last_line
from slowbook.measure.arm import Arm
from slowbook.measure.bench import Bench
from slowbook.measure.trials import Experiment, Trial
from slowbook_diagnose.training import whole_run
from slowbook_diagnose.training.inside.command import RunJob
from slowbook_diagnose.training.inside.records import (
    DRY_RUN,
    FAILED,
    FULL_RUN,
    OUT_OF_TIME,
    TrainingRun,
)
from slowbook_diagnose.training.judging import Judge, Verdict
from slowbook_diagnose.training.verdicts import RunPair, SameTraining
from slowbook_sandbox import protection
from slowbook_sandbox.inside import PYTHON

LEAST_SECONDS = 10.0  # a run may take this long after its first step, however small the budget
UNFINISHED_SECONDS = 15.0  # if the baseline's run did not finish, later runs repeat this much of it
STEPS_WITHOUT_SANDBOX = 4
ESTIMATE_MARGIN = 1.25  # a full run is tried if its estimated time, times this, fits the limit
SLOWEST_RATIO = 3  # a changed version may take this many times the baseline's time limit
# A changed version is stopped once its memory passes twice the original's, plus this.
RUNAWAY_BYTES = 1 << 30


def why_only_first_steps(bench: Bench) -> str:
    """Return why the training check may run only a job's first steps, or "" if it may run more.

    Full and dry runs reach a script's last lines, which may upload or overwrite its results.
    """
    if bench.allow_network:
        return "--allow-network allows only the first steps to be checked"
    if protection.level() == PYTHON:
        return "this kernel has no sandbox, which allows only the first steps to be checked"
    return ""


def check_first_steps(bench: Bench, arms: Sequence[Arm], steps: int) -> SameTraining:
    """Check that each variant of a script trains like the first variant, for `steps` steps.

    `same_work` calls this to compare scripts.
    """
    return TrainingCheck(bench, arms[0], first_steps=steps).of(*arms[1:])


class TrainingCheck:
    """Checks whether variants of a job train like its baseline, by comparing their runs.

    Each run may take `share` of the time budget. `first_steps` limits the check to that many steps.
    `safe_steps` is the limit where the job has no sandbox.
    """

    def __init__(
        self,
        bench: Bench,
        baseline: Arm,
        share: float = 1.0,
        *,
        first_steps: int = 0,
        safe_steps: int = STEPS_WITHOUT_SANDBOX,
        sampling: Any = None,
    ) -> None:
        self._bench, self._baseline, self._share, self._sampling = bench, baseline, share, sampling
        self.seconds = max(LEAST_SECONDS, share * bench.progress.budget)
        self._limit = "only the first steps were asked for" if first_steps else ""
        self._limit = self._limit or why_only_first_steps(bench)
        self._first_steps = first_steps or safe_steps
        self._done: dict[tuple[str, RunJob], TrainingRun] = {}
        self._latest = Experiment("training check", "training", (baseline,), {}, "")
        self._estimated_seconds: float | None = None  # of a full run
        self.trials: list[Trial] = []

    @cached_property
    def original(self) -> TrainingRun:
        """The recorded run of the baseline, which the variants are compared with.

        Unless the job is known to be short or only its first steps may run, a dry run (a few
        batches per epoch) comes first, since it tells whether a full run fits the time limit.
        """
        baseline, asked = self._baseline, RunJob(self.seconds, sampling=self._sampling)
        if self._limit:
            return self._run(baseline, asked.replace(most_steps=self._first_steps))
        if baseline.span.most_steps:  # a timing run has already reached the script's end
            full = self._run(baseline, asked)
            if full.ending != OUT_OF_TIME:
                return full
        dry = self._run(baseline, asked.replace(is_dry=True))
        if dry.kind != DRY_RUN or self._bench.locate(baseline).function:
            return dry
        self._estimated_seconds = whole_run.seconds_after_first_step(dry)
        fits = ESTIMATE_MARGIN * (self._estimated_seconds or 0) < self.seconds
        if dry.ending == OUT_OF_TIME or not fits:
            return dry
        as_it_is = self._run(baseline, asked)
        return max(as_it_is, dry, key=lambda run: (run.reached_end, _code_covered(run)))

    def of(self, *arms: Arm) -> SameTraining:
        """Run each given variant of the job, and report whether it trains like the baseline."""
        judged = list(map(self._check_variant, arms))
        return SameTraining(
            self._latest, self._baseline.label, judged, self._how_to_get_full_runs()
        )

    def timed(self, arm: Arm, lines: dict[str, list[int]] | None = None) -> TrainingRun:
        """Rerun a variant for as many steps as the training check did, recording only times.

        Every step is timed, and so are the source lines in `lines` (line numbers by file path).
        """
        asked = self._like_the_original.replace(is_only_timed=True, timed_lines=lines)
        return self._launch(arm, asked)

    @cached_property
    def _like_the_original(self) -> RunJob:
        """The command that runs a variant as far as the baseline ran."""
        original, most_steps = self.original, math.inf
        if not original.reached_end and original.ending != FAILED:
            elapsed = itertools.accumulate(step.seconds for step in original.times[1:])
            most_steps = 2 + sum(seconds < UNFINISHED_SECONDS for seconds in elapsed)
            most_steps = min(most_steps, original.steps)
        most_bytes = 2 * original.outputs.peak_bytes + RUNAWAY_BYTES
        is_dry = original.kind == DRY_RUN
        return RunJob(SLOWEST_RATIO * self.seconds, most_steps, most_bytes, is_dry)

    def _how_to_get_full_runs(self) -> str:
        """Advise the user how to make the training check cover the whole job.

        Return an empty string if more time would not help.
        """
        if self._limit or self._bench.locate(self._baseline).function:
            return ""
        if self.original.kind != DRY_RUN and self.original.ending != OUT_OF_TIME:
            return ""
        budget = "a larger --budget"
        if self._estimated_seconds:
            seconds = max(1.2 * ESTIMATE_MARGIN * self._estimated_seconds, 2 * self.seconds)
            budget = f"--budget {10 * math.ceil(seconds / self._share / 10)}"
        return (
            f"For full runs, run it again with {budget}, or with the job shortened to "
            f"{self.seconds:.0f} s or less, as by fewer epochs"
        )

    def _check_variant(self, arm: Arm) -> RunPair:
        """Run one variant of the job, and judge whether it trains like the baseline.

        If the runs differ and drew different random numbers, compare them again with fixed seeds.
        """
        judged = self._pair(arm, self.original, self._like_the_original)
        if judged.verdict.same is False and _draw_differently(judged):
            fixed = self._like_the_original.replace(fixes_randomness=True)
            again = self._pair(arm, self._run(self._baseline, fixed), fixed)
            if again.original.reached_end or not judged.original.reached_end:
                judged = judged._replace(verdict=again.verdict, has_fixed_randomness=True)
        generators = [use.generator for use in judged.original.loaders if use.generator]
        if judged.verdict.what == "samples" and generators:
            why = f"its samples differ, perhaps only in the random numbers of {generators[0]}"
            return judged._replace(verdict=Verdict(None, why))
        return judged

    def _pair(self, arm: Arm, original: TrainingRun, asked: RunJob) -> RunPair:
        """Run a variant, and compare it with a run of the baseline."""
        changed = self._run(arm, asked)
        judge = Judge(
            original,
            changed,
            lambda step: self._run(self._baseline, asked.replace(perturbs_from=step)),
            lambda: self._run(self._baseline, asked.replace(skews_readings=True)),
        )
        try:
            verdict = judge.verdict()
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
            verdict = Verdict(None, f"slowbook's own code failed, with {error!r}")
        verdict = verdict._replace(why=redaction.redacted(verdict.why))
        return RunPair(arm.label, verdict, original, changed)

    def _run(self, arm: Arm, asked: RunJob) -> TrainingRun:
        """Run a variant of the job as `asked` specifies, or return that run's cached result."""
        if (arm.label, asked) not in self._done:
            self._done[arm.label, asked] = self._launch(arm, asked)
        return self._done[arm.label, asked]

    def _launch(self, arm: Arm, asked: RunJob) -> TrainingRun:
        """Launch a variant of the job as `asked` specifies, and return what the run recorded.

        The run is a full run, a dry run or the first steps. Its summary is saved as training.json.
        """
        try:
            opened = self._bench.opened(_name(arm, asked), "training", arm, asked)
            with opened as (experiment, running):
                began = self._bench.clock()
                run = _of_all_ranks(running.ask(asked))
                # These runs have their own time limit, so they do not use the budget for timing.
                experiment.set_up_seconds = running.startup_seconds + self._bench.clock() - began
        except WorkloadError as error:
            return TrainingRun(FAILED, last_line(error))
        if self._limit and run.ending == OUT_OF_TIME:
            run = run._replace(why=self._limit)
        run = run._replace(why=redaction.redacted(run.why))
        summary = {"kind": run.kind, "steps": run.steps, "seconds": run.seconds}
        summary |= {"ending": run.ending, "why": run.why, "peak_bytes": run.outputs.peak_bytes}
        self._bench.run.write(f"{experiment.folder}/training.json", summary)
        self._latest = self._latest if asked.is_only_timed else experiment
        self.trials += experiment.trials
        return run


def _of_all_ranks(runs: list[TrainingRun]) -> TrainingRun:
    """Return the first rank's run. It has reached its end only if all the ranks have."""
    last = next((run for run in runs if not run.reached_end), runs[0])
    return runs[0]._replace(ending=last.ending, why=last.why)


def _name(arm: Arm, asked: RunJob) -> str:
    """Return the name of a run's experiment, such as "dry run of X, repeated"."""
    kind = DRY_RUN if asked.is_dry else FULL_RUN if asked.most_steps == math.inf else "first steps"
    purposes = {
        "timed": asked.is_only_timed,
        "with fixed randomness": asked.fixes_randomness,
        "with rounding errors": asked.perturbs_from is not None,
        "repeated": asked.skews_readings,
    }
    return ", ".join([f"{kind} of “{arm.label}”", *(name for name in purposes if purposes[name])])


def _code_covered(run: TrainingRun) -> int:
    """Count the source positions that a run executed, as a measure of its code coverage."""
    return sum(len(file.ran) for file in run.coverage.values())


def _draw_differently(judged: RunPair) -> bool:
    """Say whether two runs' random states or batches had diverged when their results differed."""
    if judged.verdict.what == "ending":
        return False
    last_step = judged.verdict.step or math.inf
    snapshots = judged.original.outputs.snapshots, judged.changed.outputs.snapshots
    for ours, theirs in zip(*snapshots, strict=False):
        if ours.step != theirs.step:
            break
        if (ours.random_state, ours.batch) != (theirs.random_state, theirs.batch):
            return True
        if ours.step > last_step:
            break
    return False
