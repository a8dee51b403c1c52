"""The ways in which a process becomes one of the job's ranks."""

import os
from collections.abc import Callable
from typing import Any

from slowbook.records import codec
from slowbook.worker import patching
from slowbook.worker.process import identity, sockets
from slowbook.worker.process.channel import Channel
from slowbook.worker.process.failures import BadSetting, reported_to
from slowbook.worker.process.job import Job
from slowbook_diagnose.scripts.inside import hooks
from slowbook_diagnose.scripts.inside.ranks import starting
from slowbook_diagnose.scripts.inside.ranks.group import Group
from slowbook_diagnose.scripts.inside.ranks.messages import Joined, Left, RankLaunch
from slowbook_diagnose.scripts.inside.ranks.sandbox import RankSandbox
from slowbook_diagnose.scripts.inside.ranks.team import Ranks
from slowbook_diagnose.scripts.inside.target import JobTarget
from slowbook_sandbox.inside import Sandbox


def inherited_launch() -> RankLaunch:
    """Return the world size, port, folder and sandbox that a rank inherits in its environment."""
    return codec.decode(os.environ[starting.VARIABLE])


def report(rank: int, launch: RankLaunch) -> Channel:
    """Connect this rank to slowbook, which answers with the job to run."""
    channel = Channel(sockets.connect(launch.folder, sockets.TO_SLOWBOOK))
    channel.send(Joined(rank, launch.size, os.getpid()))
    return channel


class RankMembership:
    """Tracks whether this process starts ranks, or becomes one."""

    def __init__(self, job: Job, run_to_end: Callable[..., None]) -> None:
        self._job, self._to_its_end = job, run_to_end
        self.launch: RankLaunch | None = None  # once this process is a rank
        self._starter: starting.Starter | None = None

    @property
    def has_ranks(self) -> bool:
        """Whether this process is a rank, or has started some."""
        return bool(self.launch or (self._starter and self._starter.launch))

    def watch(self) -> None:
        """Wrap the functions that start ranks and join a process group."""
        job = self._job
        if isinstance(job.sandbox, Sandbox):  # and so this is the first process, and not a rank
            self._starter = starting.Starter(JobTarget.of(job.start.target), job.sandbox, job.fail)
        Group(self._joining_group)
        patching.wrap(hooks.SPAWNED, self._spawned)

    def become(self, rank: int, launch: RankLaunch) -> None:
        """Set this process up as rank `rank`, to step with the others and share their sandbox."""
        self.launch = launch
        if launch.size > 1:
            self._job.recorder.team = Ranks(rank, launch.size, launch.folder)
        self._job.sandbox = RankSandbox(launch.sandbox)
        if self._starter:
            self._starter.is_watching = False

    def _joining_group(self, world_size: int) -> RankLaunch | None:
        """Return this rank's `RankLaunch` when the job calls `init_process_group`, or None.

        A process that started the other ranks itself becomes rank 0. The job is refused if it has
        ranks that slowbook cannot follow, such as those on other nodes.
        """
        job, starter = self._job, self._starter
        if not self.launch and starter and starter.launch and not identity.is_a_fork():
            # As under Lightning: this process has started the other ranks, and is itself rank 0.
            if starter.started + 1 < world_size:
                job.fail(BadSetting(starting.SEVERAL_NODES))
            job.channel.send(Joined(0, starter.launch.size, os.getpid()))
            self.become(0, starter.launch)
        if not self.launch and world_size > 1:
            job.fail(BadSetting(starting.OTHER_LAUNCHER.format("its own code, or on other nodes")))
        if self.launch and world_size > self.launch.size:
            job.fail(BadSetting(starting.SEVERAL_NODES))
        return self.launch

    def _spawned(self, run: Any, function: Any, rank: int, *rest: Any) -> None:
        """Run a process of `mp.spawn` as a rank."""
        job = self._job
        if identity.is_a_fork():
            if self.launch:  # a rank's own helper
                return run(function, rank, *rest)
            identity.claim()
            job.channel = report(rank, inherited_launch())
            job.channel.receive()
            self.become(rank, inherited_launch())

        def running(*arguments: Any) -> None:
            """Run the spawned function, and tell slowbook if it ends without a step."""
            with reported_to(job.channel):
                self._to_its_end(lambda: function(*arguments), may_be_a_helper=True)
            job.channel.send(Left())

        run(running, rank, *rest)
