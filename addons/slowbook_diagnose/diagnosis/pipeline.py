"""The stages of a diagnosis: profile, analyse, test the fixes, check them and benchmark them."""

import math

from slowbook.errors import WorkloadError, last_line
from slowbook.explain import finding
from slowbook.measure.arm import Arm
from slowbook.records.findings import Named
from slowbook.store import TIMELINE
from slowbook_diagnose.diagnosis.reporting import conclusion, explorer
from slowbook_diagnose.diagnosis.reporting.outcome import Benchmarked
from slowbook_diagnose.diagnosis.reporting.profiling_run import Analysis, ProfilingRun
from slowbook_diagnose.fixes.proposal import propose_fixes
from slowbook_diagnose.fixes.trying import final_benchmark
from slowbook_diagnose.fixes.trying.checking import CheckedFixes, Checker
from slowbook_diagnose.fixes.trying.fixing import Fixer
from slowbook_diagnose.fixes.trying.precondition_checks import check_preconditions
from slowbook_diagnose.fixes.trying.quick_tests import QuickResults, QuickTester
from slowbook_diagnose.profile import line_facts, recorder, rows, storage
from slowbook_diagnose.profile.context import Context
from slowbook_diagnose.profile.inside.record import RecordProfile
from slowbook_diagnose.profile.inside.recording import Recording
from slowbook_diagnose.profile.inside.run_sampling import Sampling
from slowbook_diagnose.profile.measurements import least_waiting
from slowbook_diagnose.profile.rest_of_run import with_the_rest
from slowbook_diagnose.training.check import TrainingCheck

PROFILING_RUN = "profiling"
PROBING_SHARE = 0.1  # of the budget, where steps are slow
RUN_SHARE = 0.15  # of the budget, that one full or dry run may take


def profiling_seconds(budget: float) -> float:
    """Return how long to time the job's steps for, given the budget."""
    return min(max(5.0, budget / 60), budget / 12)


class Pipeline:
    """Runs a diagnosis. Creating it profiles the job. Then call its other stages in order."""

    def __init__(self, context: Context, job: Arm, seconds: float) -> None:
        self._context, self._seconds = context, seconds
        budget = context.bench.progress.budget
        most = budget if context.has_budget and not context.bench.quick else math.inf
        asked = RecordProfile(seconds, budget=most, probing_seconds=PROBING_SHARE * budget)
        experiment, recordings = recorder.record(
            context.bench, PROFILING_RUN, job, asked, self._tell_the_slowest_line
        )
        self._tell_early(job, Analysis(recordings))
        job = job.but(job.label)
        # No later launch has to find out again whether the job trains or only infers.
        job.span = experiment.spans[job.label]._replace(marked_by=recordings[0].marked_by)
        self._check = TrainingCheck(context.bench, job, RUN_SHARE, sampling=Sampling())
        run, has_an_end = self._check.original, not context.bench.locate(job).function
        recordings = [with_the_rest(recording, run, has_an_end) for recording in recordings]
        storage.save(context.bench.run, experiment.folder, recordings)
        self.profiling_run = ProfilingRun(recordings, experiment, run, self._check.trials)
        context.keep(self.profiling_run)
        fixes, failed = propose_fixes(self.profiling_run.measured, self.profiling_run.found)
        self.fixes, self._unsafe = check_preconditions(fixes, run)
        self.profiling_run.left_out |= failed
        self._fixing = Fixer(context, job, self.profiling_run.measured)
        self.fixes = list(map(self._fixing.with_its_risk, self.fixes))
        self.quick_results = QuickResults(context.precision)
        self._chosen: list[CheckedFixes] = []  # those for the patch, and then the suggestions
        self.tried: list[Benchmarked] = []
        self._tell_early(job, self.profiling_run)

    def screen(self) -> None:
        """Run a quick A/B test of each proposed fix."""
        self.quick_results = QuickTester(self._fixing, self._seconds).of(self.fixes)
        self.quick_results.unsafe += self._unsafe
        first_changes = {why: fix.change for fix, why in reversed(self._unsafe)}
        for number, (why, change) in enumerate(first_changes.items(), start=1):
            self._context.note(f"unsafe_{number}", f"{change} is not safe here: {why}.")

    def check(self) -> list[CheckedFixes]:
        """Run the training check on the faster fixes, and choose the patch and suggestions."""
        self._chosen = Checker(self._fixing, self.quick_results, self._check, self.fixes).choose()
        return self._chosen

    def confirm(self) -> None:
        """Benchmark the chosen fixes against the original, in fresh processes."""
        context, self.tried = self._context, []
        trial = (self._check.trials or self.profiling_run.experiment.trials)[0]
        for chosen in self._chosen:
            earlier = chosen.on_top_of if any(outcome.confirmed for outcome in self.tried) else []
            try:
                comparison = final_benchmark.benchmark(
                    self._fixing, chosen.fixes, earlier, trial, 1 / len(self._chosen)
                )
            except WorkloadError as error:
                names = "; ".join(fix.change for fix in chosen.fixes)
                context.not_run(names, f"The job failed: {last_line(error)}")
                continue
            context.keep(comparison)
            is_faster = bool(finding.fixes([comparison], context.precision))
            self.tried.append(
                Benchmarked(self._fixing, self.quick_results, chosen, comparison, is_faster)
            )

    def changed_cells(self) -> dict[int, str]:
        """Return the new text of each notebook cell that the patch changes."""
        return {n: text for outcome in self.tried for n, text in outcome.changed_cells().items()}

    def code(self) -> str:
        """Return the patch as code that a running notebook can execute."""
        return "".join(outcome.code() for outcome in self.tried)

    def finding(self) -> Named:
        """Save the patch and report data, and return the diagnosis as arguments for `conclude`."""
        explorer.save(self._fixing, self.profiling_run, self.tried)
        return conclusion.conclude(
            self._fixing, self.profiling_run, self.fixes, self.quick_results, self.tried
        )

    def _tell_the_slowest_line(self, recordings: list[Recording]) -> None:
        """Print the slowest line as soon as the steps have been timed."""
        measured = least_waiting(recordings)
        # The CPU may wait for the GPU at any line, so only the GPU trace can find the slow one.
        line = None if measured.recording.on_gpu else measured.breakdown.hottest()
        if line and (heading := line_facts.heading(measured, line)):
            self._context.tell([heading])

    def _tell_early(self, job: Arm, profiled: Analysis) -> None:
        """Store and print the time breakdown and causes, so that an interrupted run keeps them."""
        bench = self._context.bench
        fixing = Fixer(self._context, job, profiled.measured)
        first_words = conclusion.first_words(fixing, profiled)
        bench.run.write(TIMELINE, rows.trace(profiled.measured))
        bench.run.amend_finding(
            **conclusion.time_fields(fixing),
            causes=profiled.causes,
            details={name: profiled.facts[name] for name in ("ranks", "whole_run")},
            why="\n".join(first_words),
        )
        self._context.tell(first_words)
