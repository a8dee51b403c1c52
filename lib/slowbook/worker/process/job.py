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
    """A base class that runs a script or `build` function, and resumes a generator at each step."""

    starts_with_a_step = False  # whether the first step comes before any command

    @property
    def is_a_rank(self) -> bool:
        """Whether this process is one rank of a distributed job. Subclasses override this."""
        return False

    @property
    def marked_by(self) -> Optional[str]:
        """The kind of event that ends a step, such as an optimizer's step, as text."""
        return "build"

    def follow(self, loader: Any, begin: Callable[[], Any]) -> Any:
        """Return the iterator to use when the job iterates a DataLoader. `begin` creates it.

        By default it is not wrapped for timing, since a `build` function's batches are timed by the
        loop that runs them.
        """
        return begin()

    def run(self, routine: Routine) -> None:
        """Run the job, and resume the generator `routine` after each step."""
        raise NotImplementedError


class Target(Message):
    """The code to measure: a file and its `build` function. Add-ons define other kinds."""

    arguments: Sequence[str] = ()

    def __init__(self, path: str, function: Optional[str] = None, folder: str = "") -> None:
        self.path, self.function, self.folder = path, function, folder

    def source(self) -> str:
        """Return the source code of the file to be measured."""
        with tokenize.open(self.path) as file:
            return file.read()

    def runner(self, job: "Job") -> Optional[Runner]:
        """Return the object that runs this kind of workload, or None for a `build` function."""
        return None


class JobChange(Message):
    """A base class for changes that are applied inside a job's process as it starts.

    Its methods are hooks, which are called in the order in which they are defined.
    """

    needs_torch = False  # whether `prepare` must be called, even if the job never imports torch
    needs_modules = False  # whether the trial is to list all that the job has imported

    def before_start(self, job: "Job") -> None:
        """Called in every process of the job as it starts, before any other hook."""

    def before_users_code(self, job: "Job", arguments: List[str]) -> None:
        """Called before the user's code runs, in the trial's first process but not in its ranks."""

    def prepare(self, job: "Job") -> None:
        """Called as soon as the job has imported torch."""


class Command(JobChange):
    """A request that slowbook sends to a running job, such as to time or profile some steps.

    If a command is planned before the launch, its `JobChange` hooks are called as the job starts.
    """

    def within(self, most_steps: int) -> "Command":
        """Return this command, shortened for a job that ends after `most_steps` steps."""
        return self

    def run(self, job: "Job") -> Routine:
        """Carry out the command, and return its reply. Each `yield` waits for one step."""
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
    """The job that runs in this process, with its step timer and its connection to slowbook."""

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
        """The `JobChange` hooks to call as the job starts: the add-ons' and a planned command's."""
        return [*self.start.changes, *filter(None, [self.start.planned])]

    @property
    def needs_torch(self) -> bool:
        """Whether torch must be imported, even if the job does not import it."""
        return bool(self.start.overrides) or any(change.needs_torch for change in self.changes)

    @property
    def overrides(self) -> Overrides:
        """The object that overrides the job's settings. The first access patches DataLoader."""
        return self.watch_loaders()

    def watch_loaders(self) -> Overrides:
        """Patch DataLoader to track and override the job's loaders, and return the `Overrides`.

        The patch is applied once. A `build` function needs it only to be overridden or profiled.
        """
        self._overrides = self._overrides or Overrides(self.start.overrides, self.runner.follow)
        return self._overrides

    def before_users_code(self, arguments: List[str]) -> None:
        """Call each add-on's and planned command's hook, just before the user's code runs."""
        for change in self.changes:
            change.before_users_code(self, arguments)

    def save_progress(self, **changes: Any) -> None:
        """Send slowbook the running command's updated fields, so that a relaunch can resume it."""
        self.channel.send(SavedProgress(changes))

    def apply_overrides(self) -> None:
        """Apply the variant's overrides of the thread count and `cudnn.benchmark`, if any."""
        if self.start.overrides:
            self.overrides.apply()

    def data_loader(self) -> Any:
        """Return the DataLoader behind the training batches, if there is one."""
        return self.overrides.behind(self.recorder.loader)

    def first_step(self) -> Routine:
        """Return the record of the job's first step, waiting for that step if necessary."""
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
