"""The job in one trial's process, and the base classes through which add-ons change it."""

import tokenize
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from slowbook.records.codec import Message
from slowbook.records.messages import Alive, Ending, Progress, Span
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
        return False

    @property
    def marked_by(self) -> Optional[str]:
        """What ends a step, in words."""
        return "build"

    def follow(self, loader: Any, begin: Callable[[], Any]) -> Any:
        """Return the iterator for a pass over any DataLoader. A `build` follows its own batches."""
        return begin()

    def run(self, routine: Routine) -> None:
        raise NotImplementedError


class Target(Message):
    """A file with a `build` function. Add-ons have other kinds of target."""

    arguments: Sequence[str] = ()

    def __init__(self, path: str, function: Optional[str] = None, folder: str = "") -> None:
        self.path, self.function, self.folder = path, function, folder

    def source(self) -> str:
        with tokenize.open(self.path) as file:
            return file.read()

    def runner(self, job: "Job") -> Optional[Runner]:
        """Return None to have its function run as a `build`."""
        return None


class JobChange(Message):
    """Something that is done to a job as it starts. These methods are called in this order."""

    needs_torch = False  # whether `prepare` must be called, even if the job never imports torch
    needs_modules = False  # whether the trial is to list all that the job has imported

    def before_start(self, job: "Job") -> None:
        pass

    def before_users_code(self, job: "Job", arguments: List[str]) -> None:
        """Called in the trial's first process alone, and not in the ranks that it starts."""

    def prepare(self, job: "Job") -> None:
        """Called as soon as the job has imported torch."""


class Command(JobChange):
    """Something that a running job is asked to do. A start prepares for the one that is planned."""

    def within(self, most_steps: int) -> "Command":
        """Return it fitted to a job that ends after so many steps."""
        return self

    def run(self, job: "Job") -> Routine:
        """Wait for each step with `yield`, and return the reply."""
        raise NotImplementedError


class Start(NamedTuple):
    target: Target
    device: str
    settings: Dict[str, Any]
    seed: int
    overrides: Dict[str, Any]
    changes: Sequence[JobChange]
    patience_seconds: float
    planned: Optional[Command] = None  # the untimed command that will follow
    span: Span = Span()
    keeps_memory: bool = False  # glibc never returns freed memory, so it causes no page faults
    allow_network: bool = False


class Guard:
    """Protects the user's files from the job. This one does nothing, for a bundled `build`."""

    level: Optional[str] = None

    def keep_caches(self) -> None:
        pass


class Job:
    runner: Runner
    prepared: Any  # what the planned command has set up for itself

    def __init__(self, channel: Channel, start: Start) -> None:
        self.channel, self.start = channel, start
        self.first: Optional[Step] = None
        self.guard = Guard()
        self.recorder = Recorder(devices.Device(), lambda: self.channel.send(Alive()))
        self.events = self.recorder.events
        self._overrides: Optional[Overrides] = None

    @property
    def changes(self) -> List[JobChange]:
        return [*self.start.changes, *filter(None, [self.start.planned])]

    @property
    def needs_torch(self) -> bool:
        return bool(self.start.overrides) or any(change.needs_torch for change in self.changes)

    @property
    def overrides(self) -> Overrides:
        return self.watch_loaders()

    def watch_loaders(self) -> Overrides:
        """Wrap torch's loaders. A `build` is spared that, unless it is changed or examined."""
        self._overrides = self._overrides or Overrides(self.start.overrides, self.runner.follow)
        return self._overrides

    def before_users_code(self, arguments: List[str]) -> None:
        for change in self.changes:
            change.before_users_code(self, arguments)

    def save_progress(self, **changes: Any) -> None:
        """If the job ends, a new start is given the running command with these changes."""
        self.channel.send(Progress(changes))

    def apply_overrides(self) -> None:
        if self.start.overrides:
            self.overrides.apply()

    def data_loader(self) -> Any:
        """Return the DataLoader behind the training batches, if there is one."""
        return self.overrides.behind(self.recorder.loader)

    def first_step(self) -> Routine:
        if self.first is None:
            (self.first,), _ = yield from self.recorder.window(Amount(1))
        return self.first

    def ending(self) -> Ending:
        device = self.recorder.device
        self.guard.keep_caches()
        needs_modules = any(change.needs_modules for change in self.changes)
        return Ending(
            facts.describe(device)._replace(guard=self.guard.level),
            device.usage(facts.peak_bytes()),
            self.recorder.background,
            self.recorder.epoch_steps(),
            imports.code_in_use(self.start.target.path),
            self.recorder.team.size,
            self.recorder.is_sized,
            imports.modules_in_use() if needs_modules else {},
        )

    def fail(self, error: BaseException) -> None:
        failures.report_and_exit(self.channel, error)
