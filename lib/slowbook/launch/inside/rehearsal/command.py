"""The command that rehearses a job. Its reply is the last thing that the process says."""

import _thread
import math
import os
import select
import threading
import time
import traceback
from typing import Any, List, NamedTuple, Optional, Sequence

from ....records.messages import Alive
from ....records.rehearsal import (
    FAILED,
    FINISHED,
    HELD_BACK,
    OURS,
    UNFINISHED,
    Rehearsal,
    Stretch,
    Work,
)
from ....records.warden import Attempt
from ....worker import patching, stacks
from ....worker.batches import RANK_SEED
from ....worker.process import failures, identity
from ....worker.process.job import Job
from ....worker.recorder import Routine
from . import calls, randomness
from .directing import Director
from .garbage import Garbage
from .ledger import STEPS, Ledger
from .loaders import Loaders, Pass
from .trainers import Trainers
from .training import Watch

MOST_STEPS, FEWEST_UNCUT_STEPS = 400, 8
BUILD_EPOCHS = 3  # a `build` has no end of its own
_PROGRAMS = ("subprocess:Popen.__init__", "os:system", "os:execv", "os:execve")
_PROGRAMS += ("os:posix_spawn", "os:posix_spawnp")  # type: ignore[assignment]


class Rehearse(NamedTuple):
    seconds: float  # the most that it may take after the first step
    first_steps: int = 0  # if it is set, nothing is cut, and the job is stopped after so many
    turns: int = 3  # that a loop takes before it skips any
    route: Sequence[int] = ()  # the numbers of steps that it must take, in order
    cuts_evaluations: bool = True
    is_still: bool = False  # with dropout, noise and shuffles that do not depend on shapes
    is_nudged: bool = False
    uncut_seconds: float = math.inf  # the most, if it trains in a library's own loop
    sampling: Any = None  # has `begin(job)`, whose result gives the moments when it is called

    def before_start(self, job: Job) -> None:
        job.prepared = Stage(job, self)

    def prepare(self, job: Job) -> "Stage":
        job.watch_loaders()
        return job.prepared.prepare()

    def run(self, job: Job) -> Routine:
        return job.prepared.run()


class Stage:
    def __init__(self, job: Job, asked: Rehearse) -> None:
        self._job, self._asked, self._ledger = job, asked, Ledger(job.recorder.clock)
        self._director, self._began = Director(self._ledger, asked), job.recorder.clock()
        self._is_cut = job.runner.starts_with_a_step and not asked.first_steps
        self._steps: List[Work] = []
        self._ending: List[Any] = []  # what it is, and why; the first that is said counts
        self._moments: Any = None
        self._seeds = randomness.noted_seeds()
        if asked.is_still:
            randomness.hold_still(lambda: self._ledger.number)
        if self._is_cut:
            job.runner.on_start = self._begin
            patching.wrap(_PROGRAMS, self._starting_a_program)

    def _begin(self) -> None:
        os.environ[calls.VARIABLE] = "1"
        self._director.begin()
        self._began = self._ledger.clock()
        if self._asked.sampling is not None:
            self._moments = self._asked.sampling.begin(self._job)

    def prepare(self) -> "Stage":
        job, ledger, asked = self._job, self._ledger, self._asked
        self._loaders = Loaders(job, ledger, self._director.loops, asked)
        self._watch, self._garbage = Watch(ledger, self._loaders, asked.is_nudged), Garbage(ledger)
        self._trainers = Trainers(ledger, self._loaders, asked) if self._is_cut else None
        if not (self._is_cut or asked.first_steps):
            self._loaders.shorten = self._shorten_a_build
        job.recorder.is_skipping = lambda: ledger.is_skipping
        job.recorder.on_count = self._on_step
        return self

    def run(self) -> Routine:
        job, ledger, asked = self._job, self._ledger, self._asked
        if self._steps:  # it has waited for this command since then
            ledger.stretches.append(Stretch(OURS, self._steps[0].ended, ledger.clock()))
        job.counter.note_rehearsal()
        job.recorder.heartbeat, job.runner.on_end = bool, self._on_end
        self._wake_up, self._bell = os.pipe()
        _thread.start_new_thread(self._await_ending, ())  # not one of threading's, which are joined
        most = asked.first_steps or (
            MOST_STEPS if self._is_cut else BUILD_EPOCHS * (asked.turns + 1)
        )
        deadline = time.monotonic() + asked.uncut_seconds
        while ledger.steps_run < most and (time.monotonic() < deadline or self._may_be_shortened):
            yield
        if asked.first_steps or self._is_cut:
            why = "a loop that trains could not be shortened" * self._is_cut
            self._end(UNFINISHED, why)
        self._end(FINISHED, "")

    @property
    def _may_be_shortened(self) -> bool:
        is_early = self._ledger.steps_run < FEWEST_UNCUT_STEPS or self._job.recorder.team.size > 1
        has_a_loop = self._director.loops.functions or (self._trainers and self._trainers.planned)
        return bool(is_early or has_a_loop or not self._is_cut)

    def _on_step(self, count: int) -> None:
        job, ledger = self._job, self._ledger
        job.counter.note(count)
        self._stand_if_ended()
        ledger.note(STEPS)
        ledger.steps_run += 1
        if count == 1:
            self._director.loops.team = job.recorder.team
            self._director.comparisons.unmute()
        job.recorder.device.synchronize()
        with ledger.ours():
            seed = job.start.seed + ledger.number + RANK_SEED * job.recorder.team.rank
            self._steps.append(self._watch.end_work(seed % 2**32))

    def _shorten_a_build(self, source: Pass) -> None:
        if source.given == self._asked.turns:
            source.use.move(source.use.batches or 0)
            self._ledger.counts["epochs"] += 1

    def _on_end(self, error: Optional[BaseException]) -> None:
        if error is None:
            threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001  # as Python would
            self._end(FINISHED, "")
        elif self._job.recorder.team.size == 1:  # other ranks would wait for this one
            frames = [
                pair
                for pair in traceback.walk_tb(error.__traceback__)
                if stacks.is_users(pair[0].f_code)
            ]
            where = (
                " at {}".format(stacks.location(frames[-1][0].f_code, frames[-1][1]))
                if frames
                else ""
            )
            said = str(error).strip().partition("\n")[0][:300].rstrip(".")
            self._end(FAILED, "{}{}: {}".format(type(error).__name__, where, said))

    def _starting_a_program(self, start: Any, *arguments: Any, **options: Any) -> Any:
        """After the training it may be a shutdown, or the next job."""
        is_a_compiler = any(
            name.startswith(("torch._inductor", "triton")) for name in stacks.modules()
        )
        if self._is_past_training and not is_a_compiler:
            if identity.is_a_fork():
                os._exit(0)
            self._end(HELD_BACK, "{} would start a program".format(stacks.caller() or "a library"))
        return start(*arguments, **options)

    @property
    def _is_past_training(self) -> bool:
        is_fitting = self._steps and self._trainers and self._trainers.fit
        return self._director.loops.are_past_training and not is_fitting

    def _end(self, ending: str, why: str) -> None:
        """It never returns. An exception would run the script's clean-up."""
        self._ending.append((ending, why, self._ledger.clock()))
        os.write(self._bell, b"!")
        self._stand_if_ended()

    def _stand_if_ended(self) -> None:
        while self._ending:
            time.sleep(1)

    def _await_ending(self) -> None:
        """In a thread, since the job may be held by the guard, or be in a long call."""
        job, channel = self._job, self._job.channel
        try:
            deadline = time.monotonic() + self._asked.seconds
            while not self._ending:
                ready = select.select([self._wake_up, channel.connection], [], [], 0.5)[0]
                attempt = channel.receive() if channel.connection in ready else None
                if attempt:  # the guard has stopped it
                    ending = HELD_BACK if self._is_past_training else UNFINISHED
                    why = "{} would send {}".format(attempt.line or "a library", attempt.what)
                    self._ending.append((ending, why, self._ledger.clock()))
                elif time.monotonic() > deadline:
                    why = "it took more than {:.0f} s".format(self._asked.seconds)
                    self._ending.append((UNFINISHED, why, self._ledger.clock()))
                channel.send(Alive())
            channel.send(self._reply(*self._ending[0]))
            while isinstance(channel.receive(), Attempt):  # until it is told to finish
                pass
            channel.send(job.ending())
            if job.runner.is_a_rank:  # its launcher would take its end for a failure
                channel.receive()
        except Exception as error:
            job.fail(error)
        failures.exit_with_group()

    def _reply(self, ending: str, why: str, ended: float) -> Rehearsal:
        ledger, watch = self._ledger, self._watch
        return Rehearsal(
            ending,
            why,
            self._began,
            list(self._steps),
            watch.end_work(0)._replace(ended=ended),
            watch.weights,
            watch.saved,
            dict(ledger.counts),
            self._trainers.planned if self._trainers else {},
            ledger.is_endless,
            ledger.cut_evaluations,
            ledger.all_stretches(),
            ledger.repeats,
            list(self._director.unreached()),
            self._loaders.facts(),
            self._seeds,
            self._garbage.most_bytes,
            self._moments(self._director.loops.functions) if self._moments else [],
        )
