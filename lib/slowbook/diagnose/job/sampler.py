"""Sample the job's stack on a regular tick."""

from __future__ import annotations

import _thread
import contextlib
import math
import signal
import sys
import time
from typing import Any, Callable, Iterator, NamedTuple, Tuple

from ...worker import stacks
from ...worker.recorder import Recorder
from ..records import LineTime

TICK_SECONDS = 0.00371  # not a round number, so that a job's own timers do not keep step with it
LATE_SECONDS = 0.0003


class Code(NamedTuple):
    """Stands for a code object, which is slow to hash."""

    co_filename: str
    co_name: str
    co_qualname: str


Stack = Tuple[Tuple[Code, int], ...]  # each frame's code and line, innermost first
_codes: dict[int, tuple[Code, Any]] = {}  # each keeps its code object, and so its id


class Sample(NamedTuple):
    start: float
    seconds: float
    step: int
    stack: Stack
    with_gradients: bool


def snapshot(frame: Any) -> Stack:
    found = []
    while frame is not None:
        code = frame.f_code
        if id(code) not in _codes:
            qualified = getattr(code, "co_qualname", code.co_name)
            _codes[id(code)] = Code(code.co_filename, code.co_name, qualified), code
        found.append((_codes[id(code)][0], frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(found)


class Sampler:
    """Python runs a signal's handler only once a long call has returned, and maybe a line later.

    So while the handler is late, a thread notes the line that is really running.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._main = recorder, _thread.get_ident()
        self._samples: list[Sample] | None = None
        self._stacks: dict[Stack, Stack] = {}  # so that each is held once
        self._tick, self._due = 0, math.inf
        self._seen_while_late: Stack | None = None
        self.on_tick: Callable[[], None] | None = None
        self.other_threads: list[LineTime] = []  # what they did while the job waited for a batch
        # Lightning puts back the handlers that it found, and by default this signal kills.
        signal.signal(signal.SIGALRM, self._sample)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[list[Sample]]:
        samples = self._samples = []
        earlier = signal.signal(signal.SIGALRM, self._sample)
        signal.siginterrupt(signal.SIGALRM, False)  # native code may not expect to be interrupted
        _thread.start_new_thread(self._watch, (samples,))  # unlike threading's, it is not counted
        self._tick = int(self._recorder.clock() / TICK_SECONDS)
        self._arm()
        try:
            yield samples
        finally:
            self._samples = None  # first, so that no timer is set again
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, earlier or signal.SIG_DFL)

    def _arm(self) -> None:
        now = self._recorder.clock()
        delay = max((self._tick + 1) * TICK_SECONDS - now, 5e-5)
        self._seen_while_late, self._due = None, now + delay
        signal.setitimer(signal.ITIMER_REAL, delay)

    def _watch(self, samples: list[Sample]) -> None:
        while self._samples is samples:
            time.sleep(TICK_SECONDS)
            if self._seen_while_late is None and self._recorder.clock() > self._due + LATE_SECONDS:
                self._seen_while_late = snapshot(sys._current_frames().get(self._main))

    def _sample(self, number: int, frame: Any) -> None:
        self._due = math.inf
        if self._samples is None:
            return
        tick = int(self._recorder.clock() / TICK_SECONDS)
        last, self._tick = self._tick, tick
        if tick > last:
            stack = self._seen_while_late
            if not stack or stack[0][0].co_name in ("_sample", "_arm"):
                stack = snapshot(frame)
            start, seconds = last * TICK_SECONDS, (tick - last) * TICK_SECONDS
            with_gradients = sys.modules["torch"].is_grad_enabled()
            stack = self._stacks.setdefault(stack, stack)
            self._samples.append(
                Sample(start, seconds, self._recorder.count, stack, with_gradients)
            )
            if self._recorder.fetching:
                self._sample_other_threads(seconds)
        if self.on_tick:
            self.on_tick()
        self._arm()

    def _sample_other_threads(self, seconds: float) -> None:
        # No frame is kept in a variable: this one would hold itself, and with it the job's locals.
        for thread in set(sys._current_frames()) - {self._main}:
            stack = snapshot(sys._current_frames().get(thread))
            for point in [point for point in stack if stacks.is_users(point[0])][:1]:
                self.other_threads.append(LineTime("thread", stacks.location(*point), seconds))
