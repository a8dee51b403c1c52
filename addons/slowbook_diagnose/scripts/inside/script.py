"""Run an unmodified script once, in a new interpreter and inside the sandbox."""

import os
import sys
from collections.abc import Callable
from typing import Any

from slowbook.records.messages import JobEnded
from slowbook.records.steps import PAUSES
from slowbook.worker import patching
from slowbook.worker.batches import RANK_SEED, seed_on_import
from slowbook.worker.events import announce
from slowbook.worker.machine import devices
from slowbook.worker.process import identity
from slowbook.worker.process.failures import BadSetting, Misuse, exit_now, say_and_exit
from slowbook.worker.process.job import Job, Runner
from slowbook.worker.recorder import LoaderPass, Routine
from slowbook.worker.settings import fill
from slowbook_diagnose.scripts.inside import programs, requirements
from slowbook_diagnose.scripts.inside.children import ChildFollower
from slowbook_diagnose.scripts.inside.ranks.member import RankMembership
from slowbook_diagnose.scripts.inside.step_ends import StepEnds
from slowbook_diagnose.scripts.inside.target import JobTarget
from slowbook_sandbox.inside import natives

NO_STEPS = """{0} ended {1}, so it has no steps to time.
A step is an optimizer's step, a backward pass, a DataLoader's batch or a call of a model. """
FOR_A_CELL = """
Put the whole loop in the cell. For other work, write a function that takes one step, and call
slowbook.run_diagnosis(function)."""
FOR_A_SCRIPT = """It is
seen in the script's own process, in a fork that it joins, or under torch.multiprocessing.spawn.
For other work, add these lines to a file, and name the target as FILE.py:build:

    def build(device):
        model = ...                 # as now, on the device
        batches = ...               # any list, or anything that can be iterated again

        def step(batch):
            ...                     # the body of the loop

        return batches, step"""
NO_STEP_IN_TIME = (
    "The job went on loading batches for {:.0f} s without a training step, and was stopped. "
    "If it only evaluates, as under --eval-only, run it so that it trains. "
    "If a step is that far away, raise the budget."
)
OTHER_DEVICE = (
    "The job runs on {}, whose work slowbook cannot wait for, so its times would be wrong. Run it "
    "on the CPU or on CUDA, or record a trace and diagnose that."
)
PATIENCE_BETWEEN_STEPS = 10  # times the wait for the first step, since a validation may be long


class Script(Runner):
    """Runs the user's unmodified script, and hands control to slowbook after each step.

    In a rank's process, `command` holds the arguments that the launcher gave to Python.
    """

    starts_with_a_step = True
    _routine: Routine

    def __init__(self, job: Job, command: list[str] | None = None) -> None:
        self._job, self._recorder, self.command = job, job.recorder, command
        self.member = RankMembership(job, self.run_to_end)
        self._ends: StepEnds | None = None  # None until the script has imported torch
        self._elsewhere = ChildFollower(job, self.member, self.run_to_end)
        if job.start.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    @property
    def marked_by(self) -> str | None:
        """The kind of event that ends a step, such as an optimizer's step."""
        return self._ends.marked_by if self._ends else None

    @property
    def is_a_rank(self) -> bool:
        """Whether this process is one rank of a distributed job."""
        return self.member.launch is not None

    def follow(self, loader: Any, begin: Callable[[], Any]) -> Any:
        """Start iterating over a DataLoader, and return an iterator that times each fetch."""
        return self._recorder.follow(loader, begin)

    def run(self, routine: Routine) -> None:
        """Run the user's script, and exit the process instead of returning.

        `routine` is the generator that carries out slowbook's commands. It is resumed after each
        step.
        """
        target, self._routine = JobTarget.of(self._job.start.target), routine
        if self.command:
            target = programs.as_launched(target, self.command)
        else:
            options = len(target.launcher or ())
            words = [*(target.launcher or ()), *target.arguments]
            words = fill(words, self._job.start.settings)
            target = target.replace(launcher=words[:options], arguments=words[options:])
            self._job.before_users_code(words)
        requirements.enforce(self._job)
        self.member.watch()
        self._elsewhere.watch()
        patching.after_import("torch", self._watch)
        seed_on_import(self._job.start.seed + RANK_SEED * self._recorder.team.rank)
        next(routine)
        if self.command and self.command[0] == "-c":  # from mp.spawn, which will call `run_to_end`
            self._begin()
            _run_spawned(self.command)
        self.run_to_end(lambda: programs.run(target, self._begin))

    def _begin(self) -> None:
        """Start timing the job's first step, and announce that the job has started."""
        self._recorder.began = self._recorder.clock()
        announce(self._job.events.job_starts)

    def run_to_end(self, run: Callable[[], object], may_be_a_helper: bool = False) -> None:
        """Run the script to its end, tell slowbook how many steps it took, and exit.

        It returns only in a helper process that took no step.
        """
        recorder, target = self._recorder, JobTarget.of(self._job.start.target)
        try:
            run()
            if not may_be_a_helper:
                self._elsewhere.wait()
        except (Exception, SystemExit) as error:
            has_failed = not isinstance(error, SystemExit) or error.code
            # A script may check results against its dataset, which slowbook's batches do not match.
            has_failed = has_failed and recorder.fed_epoch_ended_at < recorder.count
            if has_failed and not identity.is_a_fork():
                announce(self._job.events.job_ends, error)
            if has_failed or identity.is_a_fork():
                raise
        if identity.is_a_fork():
            return
        announce(self._job.events.job_ends, None)
        if recorder.count < 2 and not (self._ends and self._ends.take_for_inference()):
            if may_be_a_helper and not recorder.count:
                return
            why = "before a second step" if recorder.count else "without taking a step"
            name = "The cell" if target.copy else target.module or os.path.basename(target.path)
            advice = FOR_A_CELL if target.copy else FOR_A_SCRIPT
            raise BadSetting(NO_STEPS.format(name, why) + advice)
        self._job.sandbox.keep_caches()
        say_and_exit(self._job.channel, JobEnded(recorder.count, self.marked_by))

    def _resume(self, step: Any) -> None:
        """Pass a finished step's record to slowbook's command loop, and exit if that has ended."""
        team = self._recorder.team
        team.note_step()
        try:
            self._routine.send(step)
        except StopIteration:
            exit_now()
        team.goes_on(True)

    def _watch(self) -> None:
        """Start watching for steps, batches and checkpoints, once torch has been imported."""
        patching.wrap(natives.SAVERS, self._timed_save)
        self._job.watch_loaders()
        self._job.apply_overrides()
        self._recorder.events.after_fetch.append(self._check_patience)
        self._ends = StepEnds(self._recorder, self._end_step, self._job.start.span.marked_by)

    def _end_step(self, device: str) -> None:
        """Record the end of a step, and pass the record to slowbook's command loop.

        After the first step, also apply the setting overrides and start timing the job's GPU, or
        refuse a device that slowbook cannot time.
        """
        if not (identity.is_training_thread() or self._elsewhere.take_over()):
            return
        step = self._recorder.end_step()
        if self._recorder.count == 1:
            self._job.apply_overrides()
            if device.partition(":")[0] not in ("cpu", "cuda", "meta"):
                self._job.fail(BadSetting(OTHER_DEVICE.format(device)))
            if device.startswith("cuda") and self._recorder.device.type == "cpu":
                self._recorder.device = devices.connect(device, make_current=False)
        apart = dict(zip(PAUSES, (step.validation, step.checkpoint)))
        self._resume(step._replace(signals=apart))

    def _check_patience(self, source: LoaderPass, batch: Any) -> None:
        """Stop a job that keeps loading batches without taking a step."""
        waited = self._recorder.clock() - self._recorder.fetching_since
        times = PATIENCE_BETWEEN_STEPS if self._recorder.count else 1
        if waited > self._job.start.patience_seconds * times:
            self._job.fail(Misuse(NO_STEP_IN_TIME.format(waited)))

    def _timed_save(self, save: Any, *arguments: Any, **options: Any) -> Any:
        """Call a function that saves a checkpoint, and record its time."""
        began, outer = self._recorder.clock(), len(self._recorder.saves)
        try:
            return save(*arguments, **options)
        finally:
            self._recorder.saves[outer:] = [(began, self._recorder.clock())]


def _run_spawned(command: list[str]) -> None:
    """Run the `-c` command of a process from `mp.spawn`, and exit."""
    sys.argv = ["-c", *command[2:]]
    try:
        exec(command[1], {})
    except SystemExit as error:
        if identity.is_a_fork() or error.code:
            raise
    exit_now()
