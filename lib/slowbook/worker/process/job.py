"""The job in one trial's process, and the base classes through which add-ons change it."""

import tokenize
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from slowbook.records.codec import Message
from slowbook.records.messages import Alive, JobLength, SavedProgress, TrialSummary
from slowbook.records.steps import Amount, Step
from slowbook.worker.machine import devices, facts
from slowbook.worker.overrides import Overrides
from slowbook.worker.process import failures, imports
from slowbook.worker.process.channel import Channel
from slowbook.worker.recorder import Recorder, Routine


class Runner:
    """Runs a target's steps, and resumes a routine at the end of each."""

    starts_with_a_step = False  # whether the first step comes before any command

    @property
    def is_a_rank(self) -> bool:
        """Whether this process is one rank of a distributed job."""
        return False

    @property
    def marked_by(self) -> Optional[str]:
        """What ends a step, in words."""
        return "build"

    def follow(self, loader: Any, begin: Callable[[], Any]) -> Any:
        """Return the iterator for a pass over any DataLoader. A `build` follows its own batches."""
        return begin()

    def run(self, routine: Routine) -> None:
        """Run the job, and resume `routine` after each step."""
        raise NotImplementedError


class Target(Message):
    """A file with a `build` function. Add-ons have other kinds of target."""

    arguments: Sequence[str] = ()

    def __init__(self, path: str, function: Optional[str] = None, folder: str = "") -> None:
        self.path, self.function, self.folder = path, function, folder

    def source(self) -> str:
        """Return the text of the target's file."""
        with tokenize.open(self.path) as file:
            return file.read()

    def runner(self, job: "Job") -> Optional[Runner]:
        """Return the runner for this kind of target, or None to run its function as a `build`."""
        return None


class JobChange(Message):
    """Something that is done to a job as it starts. These methods are called in this order."""

    needs_torch = False  # whether `prepare` must be called, even if the job never imports torch
    needs_modules = False  # whether the trial is to list all that the job has imported

    def before_start(self, job: "Job") -> None:
        """Called in every process of the job, before anything else."""

    def before_users_code(self, job: "Job", arguments: List[str]) -> None:
        """Called before the user's code runs, in the trial's first process but not in its ranks."""

    def prepare(self, job: "Job") -> None:
        """Called as soon as the job has imported torch."""


class Command(JobChange):
    """Something that a running job is asked to do. A launch prepares for the planned command."""

    def within(self, most_steps: int) -> "Command":
        """Return this command, shortened for a job that ends after `most_steps` steps."""
        return self

    def run(self, job: "Job") -> Routine:
        """Wait for each step with `yield`, and return the reply."""
        raise NotImplementedError


class JobSpec(NamedTuple):
    """Everything that a new process needs to run a job."""

    target: Target
    device: str
    settings: Dict[str, Any]
    seed: int
    overrides: Dict[str, Any]
    changes: Sequence[JobChange]
    patience_seconds: float
    planned: Optional[Command] = None  # the untimed command that will follow
    span: JobLength = JobLength()
    keeps_memory: bool = False  # glibc never returns freed memory, so it causes no page faults
    allow_network: bool = False


class NoSandbox:
    """The interface of a sandbox. This one protects nothing, and is for bundled workloads."""

    level: Optional[str] = None

    def keep_caches(self) -> None:
        """Keep what the job has downloaded or compiled, for later trials."""


class Job:
    """The job that runs in this process, with its recorder and its channel to slowbook."""

    runner: Runner
    prepared: Any  # what the planned command has set up for itself

    def __init__(self, channel: Channel, start: JobSpec) -> None:
        self.channel, self.start = channel, start
        self.first: Optional[Step] = None
        self.sandbox = NoSandbox()
        self.recorder = Recorder(devices.Device(), lambda: self.channel.send(Alive()))
        self.events = self.recorder.events
        self._overrides: Optional[Overrides] = None

    @property
    def changes(self) -> List[JobChange]:
        """The changes to apply to the job, including the planned command."""
        return [*self.start.changes, *filter(None, [self.start.planned])]

    @property
    def needs_torch(self) -> bool:
        """Whether torch must be imported, even if the job does not import it."""
        return bool(self.start.overrides) or any(change.needs_torch for change in self.changes)

    @property
    def overrides(self) -> Overrides:
        """The job's overrides. Reading this patches torch's loaders."""
        return self.watch_loaders()

    def watch_loaders(self) -> Overrides:
        """Patch torch's loaders, once. A `build` needs that only to be overridden or profiled."""
        self._overrides = self._overrides or Overrides(self.start.overrides, self.runner.follow)
        return self._overrides

    def before_users_code(self, arguments: List[str]) -> None:
        """Tell the add-ons' changes to this variant that the user's code is about to run."""
        for change in self.changes:
            change.before_users_code(self, arguments)

    def save_progress(self, **changes: Any) -> None:
        """Save changes to the running command, so that a new launch can resume it."""
        self.channel.send(SavedProgress(changes))

    def apply_overrides(self) -> None:
        """Apply the variant's overrides of threads and autotuning, if it has any."""
        if self.start.overrides:
            self.overrides.apply()

    def data_loader(self) -> Any:
        """Return the DataLoader behind the training batches, if there is one."""
        return self.overrides.behind(self.recorder.loader)

    def first_step(self) -> Routine:
        """Wait for the job's first step if it has not happened, and return it."""
        if self.first is None:
            (self.first,), _ = yield from self.recorder.window(Amount(1))
        return self.first

    def ending(self) -> TrialSummary:
        """Return the summary that the trial sends as it finishes."""
        device = self.recorder.device
        self.sandbox.keep_caches()
        needs_modules = any(change.needs_modules for change in self.changes)
        return TrialSummary(
            facts.describe(device)._replace(guard=self.sandbox.level),
            device.usage(facts.peak_bytes()),
            self.recorder.background,
            self.recorder.epoch_steps(),
            imports.code_in_use(self.start.target.path),
            self.recorder.team.size,
            self.recorder.is_sized,
            imports.modules_in_use() if needs_modules else {},
        )

    def fail(self, error: BaseException) -> None:
        """Report an error to slowbook, and exit."""
        failures.report_and_exit(self.channel, error)
