"""The command for a full run, a dry run or a job's first steps. Its reply ends the process."""

import _thread
import contextlib
import math
import os
import select
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slowbook.records.messages import Alive, BlockedSend
from slowbook.records.steps import Step
from slowbook.worker import patching, stacks
from slowbook.worker.machine import devices, facts
from slowbook.worker.process import failures, identity
from slowbook.worker.process.job import Command, Job
from slowbook.worker.recorder import Routine
from slowbook_diagnose.training.inside import coverage, line_times, printing, randomness
from slowbook_diagnose.training.inside.datasets import DatasetWatch
from slowbook_diagnose.training.inside.dry_run import STEPS_AN_EPOCH, Shortener
from slowbook_diagnose.training.inside.records import (
    FAILED,
    FINISHED,
    OUR_FAILURE,
    OUT_OF_TIME,
    STOPPED,
    StepTime,
    TrainingRun,
)
from slowbook_diagnose.training.inside.trainers import Trainers
from slowbook_diagnose.training.inside.watch import TrainingWatch
from slowbook_sandbox.inside import landlock
from slowbook_sandbox.inside.counter import StepCounter

BUILD_STEPS = 4 * STEPS_AN_EPOCH  # a `build` has no end of its own, so its dry run ends here
# A run's time limit is checked after each step. A run that is stuck in a long call is stopped at
# this many times the limit.
LATEST_STOP = 3
_REPLACING_PROGRAMS = ("os:execv", "os:execve")
_OTHER_PROGRAMS = ("subprocess:Popen.__init__", "os:system", "os:posix_spawn", "os:posix_spawnp")
_THIS_FOLDER = os.path.dirname(os.path.abspath(__file__))


@dataclass(frozen=True)
class RunJob(Command):
    """Runs the job to its end or to a limit, and records what it produces."""

    needs_torch = True

    seconds: float  # the run's time limit, counted from the end of its first step
    most_steps: float = math.inf
    most_bytes: float = math.inf  # of memory
    is_dry: bool = False
    is_only_timed: bool = False  # record only times, and none of the job's outputs
    timed_lines: dict[str, list[int]] | None = None  # line numbers to time, by file path
    fixes_randomness: bool = False
    perturbs_from: int | None = None  # the step from which the weights get rounding errors
    skews_readings: bool = False  # distort clocks and memory use, to spot them in printed numbers
    sampling: Any = None  # its `begin(job)` returns a function that gives the stack's samples

    def before_start(self, job: Job) -> None:
        """Set up the recording of a full run, dry run or first steps, before torch is imported."""
        job.prepared = JobRunner(job, self)

    def prepare(self, job: Job) -> None:
        """Install the hooks on DataLoaders and on torch that record or shorten the job's run."""
        job.watch_loaders()
        job.prepared.watch_torch()

    def run(self, job: Job) -> Routine:
        """Run the job to its end, or to its limit on time, steps or memory, and record the run."""
        return job.prepared.run()


class JobRunner:
    """Carries out `RunJob` in the job's process."""

    def __init__(self, job: Job, asked: RunJob) -> None:
        self._job, self._asked, self._clock = job, asked, job.recorder.clock
        self._is_a_script = job.runner.starts_with_a_step
        self._times: list[StepTime] = []
        self._began = self._last_step_ended = self._clock()
        self._overhead = 0.0  # the seconds of our own work since the last step ended
        self._ending: tuple[str, str, float] | None = None  # its kind, why, and when
        self._samples: Any = list
        self._line_seconds: dict[str, dict[str, float]] = {}
        self._watch: TrainingWatch | None = None
        self._ended, self._announce_end = os.pipe()
        if not asked.is_only_timed:
            coverage.start()
            self._printed = printing.record_lines(lambda: len(self._times))
            self._seeds = randomness.record_seeds()
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for determinism
        if asked.skews_readings:
            printing.skew_readings()
        if self._is_a_script:
            job.events.job_starts.append(self._begin)
            others = () if landlock.can_forbid_signals() else _OTHER_PROGRAMS
            patching.wrap(_REPLACING_PROGRAMS + others, self._stop_at_program)

    def _begin(self) -> None:
        """Start the clock, and any line timing or sampling, as the script starts."""
        self._began = self._last_step_ended = self._clock()
        if self._asked.timed_lines:
            lines, times = self._asked.timed_lines, self._times
            self._line_seconds = line_times.record(lines, self._clock, times.__len__)
        if self._asked.sampling is not None:
            self._samples = self._asked.sampling.begin(self._job)

    def watch_torch(self) -> None:
        """Install the hooks that need torch, once the job has imported it."""
        job, asked = self._job, self._asked
        if asked.fixes_randomness:
            randomness.fix_randomness()
        if not asked.is_only_timed:
            self._datasets = DatasetWatch(job, self._own_work)
            self._watch = TrainingWatch(job, self._own_work, asked.perturbs_from)
        self._shortener = Shortener(job, lambda: self._clock() - self._overhead)
        if asked.is_dry:
            self._shortener.begin()
            Trainers(self._shortener)

    def run(self) -> Routine:
        """Record each step until the job ends or reaches a limit."""
        job, asked = self._job, self._asked
        StepCounter.open().has_final_command = True
        job.recorder.heartbeat = bool  # the thread below sends the heartbeats
        job.events.job_ends.append(self._on_end)
        # Not a `threading.Thread`, because Python waits for those at a script's end.
        _thread.start_new_thread(self._reply_at_the_end, ())
        step = job.first if self._is_a_script else (yield)
        spent = 0.0
        while True:
            self._note_step(step)
            spent += self._times[-1].seconds if self._times[1:] else 0.0
            if asked.is_dry and not self._is_a_script and len(self._times) == BUILD_STEPS:
                self._shortener.cuts.append((BUILD_STEPS, 0))
                self._end(FINISHED, "")
            if len(self._times) >= asked.most_steps or spent > asked.seconds:
                self._end(OUT_OF_TIME, "its time was up")
            if facts.peak_bytes() > asked.most_bytes:
                self._end(STOPPED, f"its memory passed {asked.most_bytes / 2**20:,.0f} MiB")
            step = yield

    def _note_step(self, step: Any) -> None:
        """Record a finished step's time and state, leaving out our own overhead."""
        self._wait_if_ended()
        recorder = self._job.recorder
        # `began` is when the step ended. Since the first, the job has waited for this command.
        seconds = recorder.began - self._last_step_ended - self._overhead
        seconds += self._wait_for_the_device()
        skipped = self._shortener.take_skipped_seconds()
        if not (self._watch and self._watch.was_update_skipped):
            self._times.append(_step_time(step, seconds, skipped))
            with self._own_work():
                if self._watch:
                    coverage.note_step(len(self._times))
                    self._watch.note_step(len(self._times))
                if self._asked.fixes_randomness:
                    randomness.reseed(self._job, len(self._times))
        self._overhead, self._last_step_ended = 0.0, self._clock()
        recorder.began = self._last_step_ended

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Run a block of slowbook's recording code, leaving its time out of the job's step times.

        An exception in the block ends the run as slowbook's failure, and never reaches the job.
        """
        self._wait_for_the_device()
        began = self._clock()
        try:
            yield
        except Exception as error:
            self._ending = self._ending or (OUR_FAILURE, _error_in_words(error), began)
        self._overhead += self._clock() - began

    def _wait_for_the_device(self) -> float:
        """Wait for the GPU's queued work before tensors are read, and return the seconds waited.

        The wait is the job's own time, and not slowbook's overhead.
        """
        began = self._clock()
        if self._watch and identity.is_training_thread():
            devices.wait_for_gpus()
        return self._clock() - began

    def _on_end(self, error: BaseException | None) -> None:
        """End the run, when the script finishes or raises."""
        if error is None:
            threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001  # as Python would
            self._job.recorder.device.synchronize()
            with self._own_work():
                if self._watch:
                    self._watch.take_snapshot(len(self._times) + 1)
            self._end(FINISHED, "")
        elif self._job.recorder.team.size == 1:  # other ranks would wait for this one
            raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
            is_ours = raised_in.startswith(_THIS_FOLDER) and not isinstance(error, StopIteration)
            self._end(OUR_FAILURE if is_ours else FAILED, _error_in_words(error))

    def _stop_at_program(self, start: Any, *arguments: Any, **options: Any) -> Any:
        """Intercept the job's launch of another program, and end the run instead if that is unsafe.

        The program could replace the job or signal other processes. Launches before the first step,
        by a compiler or in a DataLoader worker go ahead.
        """
        compilers = ("torch._inductor", "triton")
        is_a_compiler = any(name.startswith(compilers) for name in stacks.modules())
        if self._times and not (is_a_compiler or identity.is_a_worker()):
            self._end(STOPPED, "{} would start a program".format(stacks.caller() or "a library"))
        return start(*arguments, **options)

    def _end(self, ending: str, why: str) -> None:
        """End the run: wake the thread that sends its results, and block this thread for ever.

        Raising an exception instead would run the script's clean-up code.
        """
        self._ending = self._ending or (ending, why, self._clock())
        os.write(self._announce_end, b"!")
        self._wait_if_ended()

    def _wait_if_ended(self) -> None:
        """Block this thread for ever, if the run has ended."""
        while self._ending:
            time.sleep(1)

    def _reply_at_the_end(self) -> None:
        """Send heartbeats to slowbook until the run ends, then send its results and exit.

        This runs in its own thread, as the job may be blocked. It also ends the run if the job
        overruns its time limit or the sandbox stops it.
        """
        job, channel = self._job, self._job.channel
        try:
            deadline = printing.true_time() + LATEST_STOP * self._asked.seconds
            while not self._ending:
                ready = select.select([self._ended, channel.connection], [], [], 0.5)[0]
                attempt = channel.receive() if channel.connection in ready else None
                ending = None
                if attempt:  # the sandbox has blocked the job from sending something
                    line = attempt.line or "a library"
                    ending = STOPPED, f"{line} would send {attempt.what}", self._clock()
                elif self._ended in ready:  # a fork wrote to the pipe, unless this process did
                    ending = STOPPED, "a child process would start a program", self._clock()
                elif printing.true_time() > deadline:
                    ending = OUT_OF_TIME, "its time was up", self._clock()
                self._ending = self._ending or ending
                channel.send(Alive())
            channel.send(self._reply(*self._ending))
            while isinstance(channel.receive(), BlockedSend):  # until it is told to finish
                pass
            channel.send(job.ending())
            if job.runner.is_a_rank:  # its launcher would take its end for a failure
                channel.receive()
        except Exception as error:
            job.fail(error)
        failures.exit_with_group()

    def _reply(self, ending: str, why: str, ended: float) -> TrainingRun:
        """Collect the run's step times, outputs and code coverage into a `TrainingRun`."""
        end_seconds = max(0.0, ended - self._last_step_ended - self._overhead)
        end_seconds += self._shortener.take_skipped_seconds()
        run = TrainingRun(ending, why, list(self._times), end_seconds, self._shortener.summary())
        try:
            run = run._replace(
                line_seconds={k: dict(v) for k, v in list(self._line_seconds.items())}
            )
            if self._watch:
                run = run._replace(
                    outputs=self._watch.outputs(list(self._printed), self._seeds),
                    loaders=self._datasets.uses(),
                    coverage=coverage.collect(),
                    samples=self._samples(),
                )
        except Exception as error:
            return run._replace(ending=OUR_FAILURE, why=_error_in_words(error))
        return run


def _step_time(step: Step, seconds: float, skipped: float) -> StepTime:
    """Return a step's time, with the parts for validation and checkpoints."""
    checkpoint = min(step.checkpoint, seconds)
    validation = min(step.validation, seconds - checkpoint)
    return StepTime(seconds, validation, checkpoint, step.new_epoch, skipped)


def _error_in_words(error: BaseException) -> str:
    """Describe an error in one line, with the user's line that raised it."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    lines = [stacks.location(code, line) for code, line in frames if stacks.is_users(code)]
    where = f" at {lines[-1]}" if lines else ""
    message = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return f"{type(error).__name__}{where}: {message}".rstrip(": ")
