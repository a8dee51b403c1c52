"""The job in one trial's process. It obeys slowbook's commands between its steps."""

import contextlib
import faulthandler
import os
import signal
from typing import Any, List, Optional

from ...records.messages import Alive, Ending, Probe, Ready, Start
from ...records.steps import Amount, Step
from ..commands import Finish
from ..machine import devices, facts
from ..overrides import Overrides
from ..ranks import member
from ..recorder import Recorder, Routine
from ..targets import checkout
from ..targets.function import Function
from ..targets.script import Script
from . import failures, identity
from .channel import Channel


class Job:
    overrides: Overrides
    prepared: Any  # whatever the planned command's `prepare` returned

    def __init__(self, channel: Channel, start: Start) -> None:
        self.channel, self.start = channel, start
        self.first: Optional[Step] = None
        self.may_fail = False  # if so, its exception is raised within the running command
        self.recorder = Recorder(devices.Device(), lambda: self.channel.send(Alive()))
        self.runner: Any = (Function if start.target.function else Script)(self)

    def run(self) -> None:
        if self.start.checkout:
            self.start.checkout.prepare(self)
        if self.start.overrides:
            self.watch_loaders()
        for switch in self.start.switches:
            switch.prepare(self)
        if hasattr(self.start.planned, "prepare"):
            self.prepared = self.start.planned.prepare(self)
        routine = self._obey()
        try:
            self.runner.run(routine)
        except Exception as error:
            if not self.may_fail or identity.is_a_fork():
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
                    if self.runner.is_a_rank:  # its launcher would take its end for a failure
                        break
                    return
                reply = yield from command.run(self)
                yield from self.recorder.team.gather()
                self.channel.send(reply)
            self.channel.receive()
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
            [] if self.runner.command else facts.safe_to_preload(self.start.target.source()),
            checkout.code_in_use(self.start.target.path),
            self.recorder.team.size,
        )


def serve(channel: Channel) -> None:
    """Answer one probe, or run one job."""
    _take_charge()
    request = channel.receive()
    try:
        if isinstance(request, Probe):
            found = devices.survey(request.device)
            described = facts.describe(devices.connect(found.device)) if found.device else None
            channel.send(found._replace(facts=described))
        elif request is not None:
            os.chdir(request.target.folder)  # the kernel's, which may have moved since
            Job(channel, request).run()
    except BaseException as error:
        if identity.is_a_fork():  # one made by the workload must not answer for it
            raise
        failures.report_and_exit(channel, error)


def serve_as_rank(rank: int, command: List[str]) -> None:
    """Run a rank that the job's launcher has started, with these arguments to Python."""
    _take_charge()
    launch = member.inherited_launch()
    channel = member.report(rank, launch)
    try:
        import torch  # noqa: F401

        job = Job(channel, channel.receive())
        job.runner.command = command
        job.runner.member.become(rank, launch)
        job.run()
    except BaseException as error:
        if identity.is_a_fork():
            raise
        failures.report_and_exit(channel, error)


def _take_charge() -> None:
    identity.claim()
    faulthandler.enable(file=2)
    faulthandler.register(signal.SIGUSR1, file=2)  # slowbook asks where a hang is
