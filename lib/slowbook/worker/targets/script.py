"""Run an unmodified script, again and again if need be, behind the guard on files."""

import multiprocessing
import os
import signal
import sys
from typing import TYPE_CHECKING, Any, Callable, List, Optional

from .. import patching, stacks
from ..batches import seed_all
from ..machine import devices
from ..process import identity, scratch
from ..process.failures import BadSetting, Misuse
from ..ranks.member import Member
from ..recorder import Pass, Routine
from ..sandbox import Guard, natives
from . import launch, trackers
from .function import honour_thread_variables
from .settings import fill
from .step_ends import StepEnds

if TYPE_CHECKING:
    from ..process.job import Job

NO_STEPS = """{0} ended {1}, so it has no steps to time.
A step is an optimizer's step, a backward pass, a DataLoader's batch or a call of a model. For
other work, add these lines to a file, and name the target as FILE.py:build:

    def build(device):
        model = ...                 # as now, on the device
        batches = ...               # any list, or anything that can be iterated again

        def step(batch):
            ...                     # the body of the loop

        return batches, step"""
NO_STEP_IN_TIME = (
    "The script went on loading batches for {:.0f} s without a training step, and was stopped. "
    "If it only evaluates, as under --eval-only, run it so that it trains, or give it a build(). "
    "If a step is that far away, raise the budget."
)
NO_SECOND_START = (
    "{} ended before it had been measured, and took no steps when it was run again. Give it more "
    "epochs or steps, so that it trains for a minute."
)
RANK_SEED = 1000003  # times its number: ranks that set no seed do not draw the same numbers
PATIENCE_BETWEEN_STEPS = 10  # times that for the first, since a validation may be long


class Script:
    starts_with_a_step, starts = True, 1
    command: Optional[List[str]] = None  # in a rank's own interpreter: what Python was to be given
    guard: Any
    _ends: StepEnds
    _routine: Routine

    def __init__(self, job: "Job") -> None:
        self._job, self._recorder, self.member = job, job.recorder, Member(job)
        self._lasting_folders: List[str] = []
        self._steps_this_start = 0
        self.may_end = False  # if so, its end or failure resumes the command, with no step
        if job.start.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    @property
    def marked_by(self) -> Optional[str]:
        return self._ends.marked_by

    @property
    def is_a_rank(self) -> bool:
        return self.member.launch is not None

    def run(self, routine: Routine) -> None:
        """It is left only by the end of this process."""
        target, self._routine = self._job.start.target, routine
        source, settings = target.source(), self._job.start.settings
        if self.command:
            target = launch.as_launched(target, self.command)
        else:
            options = len(target.launcher or ())
            words = fill([*(target.launcher or ()), *(target.arguments or ())], settings)
            target = target._replace(launcher=words[:options], arguments=words[options:])
            self.guard = Guard([target.path, source] + words)
        self._watch()
        honour_thread_variables(source)
        next(routine)
        if self.command and self.command[0] == "-c":  # from mp.spawn, which will call `repeat`
            _run_spawned(self.command)
        self.repeat(lambda: launch.run(target))

    def repeat(self, run_once: Callable[[], object], may_be_a_helper: bool = False) -> None:
        """Return only if it may be a helper, and took no step."""
        target = self._job.start.target
        while True:
            self._steps_this_start = 0
            seed_all(self._job.start.seed + RANK_SEED * self._recorder.team.rank)
            self._job.apply_overrides()
            try:
                run_once()
            except (Exception, SystemExit) as error:
                has_failed = not isinstance(error, SystemExit) or error.code
                # It may check its results against its dataset, which batches of ours do not match.
                has_failed = has_failed and self._recorder.fed_epoch_ended_at < self._recorder.count
                if identity.is_a_fork() or (has_failed and not self.may_end):
                    raise
            if self.may_end:
                self.resume(None)
            if self._steps_this_start < 2 and not self._ends.take_for_inference():
                name = target.module or os.path.basename(target.path)
                if self._recorder.count > 1:
                    raise BadSetting(NO_SECOND_START.format(name))
                if may_be_a_helper and not self._steps_this_start:
                    return
                why = "before a second step" if self._steps_this_start else "without taking a step"
                raise BadSetting(NO_STEPS.format(name, why))
            self._start_again()

    def resume(self, step: Any) -> None:
        team = self._recorder.team
        team.note_step()
        try:
            self._routine.send(step)
        except StopIteration:
            _exit_now()
        team.goes_on(True)

    def _watch(self) -> None:
        trackers.switch_off()
        self.member.watch()
        # We end the script abruptly, so its sockets must be where they will be removed.
        vars(multiprocessing.current_process())["_config"]["tempdir"] = scratch.folder()
        timed = self._timed_save
        for name in natives.SAVERS:
            patching.wrap(name, timed)
        patching.wrap("os:mkdir", self._making_folder)
        self._job.watch_loaders()
        self._job.overrides.follow = self._recorder.follow
        self._recorder.on_fetch.append(self._check_patience)
        self._ends = StepEnds(self._recorder, self._end_step)

    def _start_again(self) -> None:
        _end_fork_server()
        lasting = set(filter(os.path.isdir, self._lasting_folders))
        self._recorder.team.meet_between_starts()
        self.guard.start_again()
        self._recorder.team.meet_between_starts()
        self._recorder.forget_epochs()
        self.starts += 1
        for folder in lasting:
            os.makedirs(folder, exist_ok=True)

    def _end_step(self, device: str) -> None:
        if identity.is_a_fork():
            return
        step = self._recorder.end_step()
        self._steps_this_start += 1
        if self._steps_this_start == 1:
            self._job.apply_overrides()
            if device.startswith("cuda") and self._recorder.device.type == "cpu":
                self._recorder.device = devices.connect(device)
            if self._recorder.count > 1:  # a later start's first step holds its start-up
                return
        apart = {"validation_seconds": step.validation, "checkpoint_seconds": step.checkpoint}
        self.resume(step._replace(signals=apart))

    def _check_patience(self, source: Pass, batch: Any) -> None:
        waited = self._recorder.clock() - self._recorder.began
        times = PATIENCE_BETWEEN_STEPS if self._steps_this_start else 1
        if waited > self._job.start.patience_seconds * times:
            self._job.fail(Misuse(NO_STEP_IN_TIME.format(waited)))

    def _making_folder(self, original: Any, path: Any, *rest: Any, **options: Any) -> None:
        """A module is imported only once, so the folders that it makes must outlast a start."""
        original(path, *rest, **options)
        if not options and any(
            name == "tempfile" or name.endswith("importlib._bootstrap") for name in stacks.modules()
        ):
            self._lasting_folders.append(os.path.abspath(path))

    def _timed_save(self, save: Any, *arguments: Any, **options: Any) -> Any:
        began, outer = self._recorder.clock(), len(self._recorder.saves)
        try:
            return save(*arguments, **options)
        finally:
            self._recorder.saves[outer:] = [(began, self._recorder.clock())]


def _run_spawned(command: List[str]) -> None:
    sys.argv = ["-c", *command[2:]]
    try:
        exec(command[1], {})
    except SystemExit as error:
        if identity.is_a_fork() or error.code:
            raise
    _exit_now()


def _exit_now() -> None:
    """An exception would run the script's own saving on its way out."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a DataLoader's handler would raise
    # Reaped here, the workers' processor time counts as ours, and not as a busy neighbour's.
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    sys.stdout.flush()
    os._exit(0)


def _end_fork_server() -> None:
    """Its workers would see the last start's files. Python starts another when it is needed."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    pid = getattr(server, "_forkserver_pid", None)
    if pid:
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
