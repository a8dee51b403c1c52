"""Note the lines at which the host waits for the GPU, to read a value or to copy a batch."""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
from typing import Any, Iterator

from ....records.location import Location
from ....worker import patching, stacks
from ....worker.recorder import Routine
from ...evidence import (
    Copies,
    Reads,
)
from ...timeline import LineTime
from ..lab import Lab
from .probe import Probe

READS = ("item", "tolist", "cpu", "nonzero", "__float__", "__int__", "__bool__", "__index__")
COPIES = ("to", "cuda")


class GpuReads(Probe):
    """Leaving a read out would feed the job a wrong value, so its cost is measured directly."""

    replays = True

    def look(self, lab: Lab) -> Routine:
        if not lab.on_gpu:
            return None
        blocking = Blocking(lab)
        with self.replay.feeding(self.replay.on_device()):
            yield from lab.steps(2)
            with blocking.watched():
                steps = yield from lab.steps(4, lab.seconds / 10)
        lines = blocking.lines("sync")
        blocked = sum(line.seconds for line in lines) / len(steps)
        return Reads(statistics.fmean(step.step for step in steps), blocked, lines)


class GpuCopies(Probe):
    replays = True

    def look(self, lab: Lab) -> Routine:
        if not lab.on_gpu:
            return None
        blocking, replay = Blocking(lab), self.replay
        batches = {"usual": replay.usual_batch, "on device": replay.on_device()}
        variants = {name: functools.partial(replay.feeding, b) for name, b in batches.items()}
        with blocking.watched():
            times = yield from lab.alternate(variants)
        return Copies(times["on device"] / times["usual"], blocking.lines("transfer"))


class Blocking:
    def __init__(self, lab: Lab) -> None:
        self._clock = lab.recorder.clock
        self._seconds: dict[tuple[str, Location], float] = {}

    def lines(self, kind: str) -> list[LineTime]:
        return [LineTime(k, line, s) for (k, line), s in self._seconds.items() if k == kind]

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Every call still runs, and gives its true value."""
        import torch

        def timed(name: str, original: Any) -> Any:
            def call(tensor: Any, *arguments: Any, **options: Any) -> Any:
                began = self._clock()
                result = original(tensor, *arguments, **options)
                seconds, ends_on_gpu = self._clock() - began, getattr(result, "is_cuda", False)
                is_read = tensor.is_cuda and (name == "nonzero" or not ends_on_gpu)
                if is_read or (ends_on_gpu and not tensor.is_cuda):
                    frame = sys._getframe(1)
                    at = stacks.caller() or stacks.location(frame.f_code, frame.f_lineno)
                    line = "sync" if is_read else "transfer", at
                    self._seconds[line] = self._seconds.get(line, 0.0) + seconds
                return result

            return call

        with contextlib.ExitStack() as stack:
            for name in READS + COPIES:
                call = timed(name, getattr(torch.Tensor, name))
                stack.enter_context(patching.replaced(torch.Tensor, name, call))
            yield
