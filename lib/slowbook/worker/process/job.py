"""The job in one trial's process. It obeys slowbook's commands between its steps."""

import contextlib
import faulthandler
import os
import signal
from typing import Any, Optional

from ...records.messages import Alive, Ending, Probe, Ready, Start
from ...records.steps import Amount, Step
from ..commands import Finish
from ..machine import devices, facts
from ..overrides import Overrides
from ..recorder import Recorder, Routine
from ..targets.function import Function
from ..targets.script import Script
from . import failures
from .channel import Channel


class Job:
    overrides: Overrides
    prepared: Any  # whatever the planned command's `prepare` returned

    def __init__(self, channel: Channel, start: Start) -> None:
        self.channel, self.start = channel, start
        self.first: Optional[Step] = None
        self.may_fail = False  # if so, its exception is raised within the running command
        self.recorder = Recorder(devices.Device(), lambda: channel.send(Alive()))
        self.runner: Any = (Function if start.target.function else Script)(self)

    def run(self) -> None:
        if self.start.overrides:
            self.watch_loaders()
        for switch in self.start.switches:
            switch.prepare(self)
        if hasattr(self.start.planned, "prepare"):
            self.prepared = self.start.planned.prepare(self)
        routine, pid = self._obey(), os.getpid()
        try:
            self.runner.run(routine)
        except Exception as error:
            if not self.may_fail or os.getpid() != pid:
                raise
            with contextlib.suppress(StopIteration):
                routine.throw(error)
        # Dropping its batches lets a DataLoader stop its workers and remove its files.
        for holder in (self.runner, self.recorder, self):
            vars(holder).clear()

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

    def fail(self, error: BaseException) -> None:
        failures.report_and_exit(self.channel, error)

    def _obey(self) -> Routine:
        if self.runner.starts_with_a_step:
            self.first = yield
        try:
            # Starting may have queued work, which must not run into another arm's turn.
            self.recorder.device.synchronize()
            self.channel.send(Ready())
            for command in iter(self.channel.receive, None):
                if isinstance(command, Finish):
                    self.channel.send(self._ending())
                    return
                self.channel.send((yield from command.run(self)))
        except Exception as error:  # raised from here, it could be caught by a script
            self.fail(error)
        failures.exit_with_group()  # slowbook went away

    def _ending(self) -> Ending:
        device, guard = self.recorder.device, self.runner.guard
        if guard:
            guard.keep_caches()
        return Ending(
            facts.describe(device)._replace(guard=guard and guard.level),
            device.usage(facts.peak_bytes()),
            self.recorder.background,
            self.recorder.epoch_steps(),
            facts.safe_to_preload(self.start.target.source()),
        )


def serve(channel: Channel) -> None:
    """Answer one probe, or run one job."""
    faulthandler.enable(file=2)
    faulthandler.register(signal.SIGUSR1, file=2)  # slowbook asks where a hang is
    request, pid = channel.receive(), os.getpid()
    try:
        if isinstance(request, Probe):
            found = devices.survey(request.device)
            described = facts.describe(devices.connect(found.device)) if found.device else None
            channel.send(found._replace(facts=described))
        elif request is not None:
            os.chdir(request.target.folder)  # the kernel's, which may have moved since
            Job(channel, request).run()
    except BaseException as error:
        if os.getpid() != pid:  # a fork made by the workload must not answer for it
            raise
        failures.report_and_exit(channel, error)
