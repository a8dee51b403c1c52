"""Sample the job's stack on a regular tick."""

import _thread
import contextlib
import dis
import math
import resource
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from slowbook.worker import stacks
from slowbook.worker.recorder import Recorder
from slowbook_diagnose.profile.inside import timer
from slowbook_diagnose.profile.inside.timeline import LineTime

TICK_SECONDS = 0.00371  # not a round number, so that a job's own timers do not keep step with it
# A job too short for this many ticks gets shorter ones, up to a point: each sample slows it.
WANTED_SAMPLES, SHORTEST_TICK_SECONDS = 100, TICK_SECONDS / 10
LATE_SECONDS = 0.0003
_RESUME_OPCODE = dis.opmap.get("RESUME")  # a function's first instruction, from Python 3.11 on


class Code(NamedTuple):
    """The file and names of a Python code object, used in its place as that is slow to hash."""

    co_filename: str
    co_name: str
    co_qualname: str


Stack = tuple[tuple[Code, int], ...]  # each frame's code and line, innermost first
_codes: dict[int, tuple[Code, Any]] = {}  # each keeps its code object, and so its id


class Sample(NamedTuple):
    start: float
    seconds: float
    step: int
    stack: Stack
    with_gradients: bool
    page_faults: int = 0  # of the whole process, since the last sample

    @property
    def seen_at(self) -> float:
        """The time at which the stack was read: the end of the interval that the sample covers."""
        return self.start + self.seconds - 1e-6


def snapshot(frame: Any) -> Stack:
    """Return a frame's stack as pairs of code and line, innermost first."""
    frames = []
    while frame is not None:
        code = frame.f_code
        if id(code) not in _codes:
            qualified = getattr(code, "co_qualname", code.co_name)
            _codes[id(code)] = Code(code.co_filename, code.co_name, qualified), code
        frames.append((_codes[id(code)][0], frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(frames)


def sampled_stack(frame: Any) -> Stack:
    """Return the call stack that a sample's time belongs to, given the interrupted frame.

    After a long call into C, Python's first chance to take a sample may be as it enters some
    function. That function has not run yet, so the time is its caller's.
    """
    if frame and (frame.f_lasti < 0 or frame.f_code.co_code[frame.f_lasti] == _RESUME_OPCODE):
        frame = frame.f_back
    return snapshot(frame)


def page_faults() -> int:
    """Return the number of minor page faults that this process has had so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def real_code(code: Code) -> list[Any]:
    """Return the Python code objects seen so far that have `code`'s file and names."""
    return [real for known, real in list(_codes.values()) if known == code]


class Sampler:
    """Samples the training thread's stack, on a timer signal.

    Python runs a signal's handler only once a long call has returned, and maybe a line later. So
    while the handler is late, a thread notes the line that is really running. Only the main thread
    gets signals, so where another one trains, that thread takes every sample.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._training_thread = recorder, 0
        self._samples: list[Sample] | None = None
        self._stacks: dict[Stack, Stack] = {}  # so that each is held once
        self._tick, self._due, self._page_faults = 0, math.inf, 0
        self._seen_while_late: Stack | None = None
        self.other_threads: list[LineTime] = []  # what they did while the job waited for a batch

    @property
    def has_signals(self) -> bool:
        """Whether this thread can receive the timer's signal."""
        return sys.platform == "linux" and threading.current_thread() is threading.main_thread()

    @contextlib.contextmanager
    def sampling(self, seconds: float = math.inf) -> Iterator[list[Sample]]:
        """Sample the calling thread's stack during a block of about `seconds`; yield the list."""
        self._period = min(max(seconds / WANTED_SAMPLES, SHORTEST_TICK_SECONDS), TICK_SECONDS)
        samples = self._samples = []
        self._training_thread = _thread.get_ident()
        self._tick, self._page_faults = int(self._recorder.clock() / self._period), page_faults()
        with contextlib.ExitStack() as undoing:
            if self.has_signals:
                self._timer = timer.Timer(self._on_signal)
                undoing.callback(self._timer.close)
                self._schedule()
            else:
                undoing.callback(sys.setswitchinterval, sys.getswitchinterval())
                sys.setswitchinterval(LATE_SECONDS)  # or it would see only calls that drop the GIL
            undoing.callback(setattr, self, "_samples", None)  # first, so no timer is set again
            # Unlike one of threading's, this thread is not counted as the job's.
            _thread.start_new_thread(self._watch, (samples, self.has_signals))
            yield samples

    def _schedule(self) -> None:
        """Set the timer for the next stack sample."""
        now = self._recorder.clock()
        delay = max((self._tick + 1) * self._period - now, 5e-5)
        self._seen_while_late, self._due = None, now + delay
        self._timer.ring_in(delay)

    def _watch(self, samples: list[Sample], has_signals: bool) -> None:
        """In a helper thread, read the training thread's stack whenever the timer signal is late.

        Where there are no signals, this thread takes all the samples.
        """
        while self._samples is samples:
            if not has_signals:
                self._note(samples, self._running_now(), with_gradients=True)
            elif not self._seen_while_late and self._recorder.clock() > self._due + LATE_SECONDS:
                self._seen_while_late = self._running_now()
            time.sleep(TICK_SECONDS)

    def _running_now(self) -> Stack:
        """Return the training thread's current stack."""
        return sampled_stack(sys._current_frames().get(self._training_thread))

    def _on_signal(self, number: int, frame: Any) -> None:
        """Handle the timer's signal: take a stack sample, and set the timer for the next."""
        self._due = math.inf
        if self._samples is None:
            return
        stack = self._seen_while_late
        if not stack or stack[0][0].co_filename in (__file__, timer.__file__):
            stack = sampled_stack(frame)
        # A full or dry run is sampled from before torch is imported.
        has_gradients = getattr(sys.modules.get("torch._C"), "is_grad_enabled", bool)
        self._note(self._samples, stack, has_gradients())
        if self._samples is not None:
            self._schedule()

    def _note(self, samples: list[Sample], stack: Stack, with_gradients: bool) -> None:
        """Append a stack sample that covers the clock ticks since the previous sample."""
        tick = int(self._recorder.clock() / self._period)
        last, self._tick = self._tick, tick
        if tick > last:
            start, seconds = last * self._period, (tick - last) * self._period
            stack = self._stacks.setdefault(stack, stack)
            earlier_faults, self._page_faults = self._page_faults, page_faults()
            step, faults = self._recorder.count, self._page_faults - earlier_faults
            samples.append(Sample(start, seconds, step, stack, with_gradients, faults))
            if self._recorder.fetching:
                self._sample_other_threads(seconds)

    def _sample_other_threads(self, seconds: float) -> None:
        """Note the user's line that each other thread is running."""
        # No frame is kept in a variable: this one would hold itself, and with it the job's locals.
        for thread in set(sys._current_frames()) - {self._training_thread}:
            stack = snapshot(sys._current_frames().get(thread))
            for point in [point for point in stack if stacks.is_users(point[0])][:1]:
                self.other_threads.append(LineTime("thread", stacks.location(*point), seconds))
