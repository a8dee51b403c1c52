"""The job in one trial's process. It obeys slowbook's commands between its steps."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
from typing import Any, List, Optional

from ...records.messages import Alive, Ending, Probe, Progress, Ready, Start
from ...records.steps import Amount, Step
from .. import patching, sandbox
from ..commands import Finish
from ..machine import devices, facts
from ..overrides import Overrides
from ..ranks import member
from ..recorder import Recorder, Routine
from ..targets import checkout
from ..targets.function import Function
from ..targets.script import Script
from . import failures, identity, imports, scratch
from .channel import Channel
from .counter import StepCounter


class Job:
    overrides: Overrides
    prepared: Any  # whatever the planned command's `prepare` returned

    def __init__(self, channel: Channel, start: Start) -> None:
        self.channel, self.start = channel, start
        self.first: Optional[Step] = None
        self.guard: Any = None
        self.may_fail = False  # if so, its exception is raised within the running command
        self.recorder = Recorder(devices.Device(), lambda: self.channel.send(Alive()))
        self.counter = StepCounter()
        self.recorder.on_count = self.counter.note
        self.runner: Any = (Function if start.target.function else Script)(self)

    @property
    def needs_torch(self) -> bool:
        start = self.start
        return bool(start.overrides or start.switches or hasattr(start.planned, "prepare"))

    def run(self) -> None:
        for change in (self.start.checkout, *self.start.switches):
            if hasattr(change, "before_start"):
                change.before_start(self)
        patching.after_import("torch", self._prepare)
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

    def enter_guard(self, arguments: List[str]) -> None:
        target = self.start.target
        self.guard = sandbox.Guard([target.path, target.source(), *arguments])
        is_accepted = self.start.is_bundled or os.environ.get(sandbox.VARIABLE) == sandbox.PYTHON
        if self.guard.level == sandbox.PYTHON and not is_accepted:
            raise failures.BadSetting(sandbox.NOT_CHOSEN)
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

    def fail(self, error: BaseException) -> None:
        failures.report_and_exit(self.channel, error)

    def _prepare(self) -> None:
        # We end the job abruptly, so its sockets must be where they will be removed.
        vars(multiprocessing.current_process())["_config"]["tempdir"] = scratch.folder()
        if self.start.overrides:
            self.watch_loaders()
        for switch in self.start.switches:
            if hasattr(switch, "prepare"):
                switch.prepare(self)
        if hasattr(self.start.planned, "prepare"):
            self.prepared = self.start.planned.prepare(self)

    def _obey(self) -> Routine:
        if self.runner.starts_with_a_step:
            self.first = yield
        try:
            # Starting may have queued work, which must not run into another arm's turn.
            self.recorder.device.synchronize()
            if self.guard:
                self.guard.keep_caches()  # now, in case the job is stopped for sending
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


def serve(descriptor: int) -> None:
    """Answer one probe, or run one job, and exit."""
    _take_charge()
    scratch.begin_trial()
    channel = Channel.over(descriptor)
    try:
        with imports.standard_only():
            request = channel.receive()
        if isinstance(request, Probe):
            found = devices.survey(request.device)
            described = facts.describe(devices.connect(found.device)) if found.device else None
            channel.send(found._replace(facts=described))
        elif request is not None:
            Job(channel, request).run()
    except BaseException as error:
        if identity.is_a_fork():  # one made by the workload must not answer for it
            raise
        failures.report_and_exit(channel, error)
    sys.stdout.flush()
    os._exit(0)


def serve_as_rank(rank: int, command: List[str]) -> None:
    """Run a rank that the job's launcher has started, with these arguments to Python."""
    _take_charge()
    launch = member.inherited_launch()
    channel = member.report(rank, launch)
    try:
        with imports.standard_only():
            start = channel.receive()
        job = Job(channel, start)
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
