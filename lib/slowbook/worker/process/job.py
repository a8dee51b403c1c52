"""The job in one trial's process: what it was started with, and what records it."""

import os
from typing import Any, List, Optional

from slowbook.records.messages import Alive, Ending, Progress, Start
from slowbook.records.steps import Amount, Step
from slowbook.worker.machine import devices, facts
from slowbook.worker.overrides import Overrides
from slowbook.worker.process import failures
from slowbook.worker.process.channel import Channel
from slowbook.worker.recorder import Recorder, Routine
from slowbook_diagnose.git.inside import checkout
from slowbook_sandbox import inside as guard
from slowbook_sandbox.inside.counter import StepCounter


class Job:
    runner: Any  # of a `build` or of a script
    overrides: Overrides
    prepared: Any  # whatever the planned command's `prepare` returned

    def __init__(self, channel: Channel, start: Start) -> None:
        self.channel, self.start = channel, start
        self.first: Optional[Step] = None
        self.guard: Any = None
        self.recorder = Recorder(devices.Device(), lambda: self.channel.send(Alive()))
        self.counter = StepCounter()
        self.recorder.on_count = self.counter.note

    @property
    def needs_torch(self) -> bool:
        start = self.start
        return bool(start.overrides or start.switches or hasattr(start.planned, "prepare"))

    def enter_guard(self, arguments: List[str]) -> None:
        target = self.start.target
        self.guard = guard.Guard([target.path, target.source(), *arguments])
        is_accepted = (
            self.start.is_a_workload_cell or os.environ.get(guard.VARIABLE) == guard.PYTHON
        )
        if self.guard.level == guard.PYTHON and not is_accepted:
            raise failures.BadSetting(guard.NOT_CHOSEN)
        self.guard.call_the_warden(self.start.allow_network)

    def save_progress(self, **changes: Any) -> None:
        """If the script ends, a new start is given the running command with these changes."""
        self.channel.send(Progress(changes))

    def say_last(self, message: Any) -> None:
        failures.say_and_exit(self.channel, message)

    def watch_loaders(self) -> None:
        """Only a script, or a job that is changed or examined, has torch's classes wrapped."""
        if not hasattr(self, "overrides"):
            self.overrides = Overrides(self.start.overrides)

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
        device, guard = self.recorder.device, self.guard
        if guard:
            guard.keep_caches()
        return Ending(
            facts.describe(device)._replace(guard=guard and guard.level),
            device.usage(facts.peak_bytes()),
            self.recorder.background,
            self.recorder.epoch_steps(),
            checkout.code_in_use(self.start.target.path),
            self.recorder.team.size,
            self.recorder.is_sized,
            checkout.modules_in_use() if self.start.checkout else {},
        )

    def fail(self, error: BaseException) -> None:
        failures.report_and_exit(self.channel, error)
