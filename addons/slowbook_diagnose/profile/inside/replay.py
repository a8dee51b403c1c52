"""Run the job's own step on batches that were loaded beforehand."""

import contextlib
import copy
import functools
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from slowbook.records.steps import Amount
from slowbook.worker.batches import tensors
from slowbook.worker.machine import facts
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.evidence import ReplayTime, ThreadTime
from slowbook_diagnose.profile.inside.live_job import MOST_HOST_BYTES, LiveJob
from slowbook_diagnose.scripts.inside import random_state

BLOCK_STEPS = 3  # the first step of a block is not timed, as a framework may hold one batch ahead
MOST_BLOCKS = 20


class Replay:
    def __init__(self, live: LiveJob) -> None:
        self._live, self._recorder, self._has_begun = live, live.recorder, False
        self._batches: list[Any] = []
        self._blocks = 1

    @property
    def usual_batch(self) -> Any:
        """The preloaded batch of median size."""
        by_size = sorted(self._batches, key=lambda batch: [tuple(t.shape) for t in tensors(batch)])
        return by_size[len(by_size) // 2] if by_size else None

    def begin(self) -> Routine:
        """Preload batches, and from now on give the job the median-sized one in every step."""
        if not self._has_begun:
            self._has_begun, self._seconds = True, self._live.seconds / 6
            self._block = BLOCK_STEPS * self._recorder.batches_a_step
            yield from self._load(self._live.step_seconds or self._live.seconds)
            self.feed([self.usual_batch])

    def _load(self, step_seconds: float) -> Routine:
        """Fetch the job's next batches, and let its loader fill up and fall idle."""
        team, fitting = self._recorder.team, int(self._seconds / BLOCK_STEPS / step_seconds)
        fitting = int(min(fitting, (self._live.steps_left - 1) / (2 * BLOCK_STEPS + 1)))
        blocks = self._blocks = yield from team.agree(min(MOST_BLOCKS, max(1, fitting)))

        def loading(fetch: Callable[[], Any]) -> Any:
            """Preload the batches, and wait for the loader to fall idle."""
            size, most_bytes = 0, MOST_HOST_BYTES
            while len(self._batches) < blocks * self._block and size < most_bytes:
                block = [converted(fetch(), _clone) for _ in range(self._block)]
                size += sum(getattr(tensor, "nbytes", 0) for tensor in tensors(block))
                if any(getattr(tensor, "is_cuda", False) for tensor in tensors(block)):
                    most_bytes = self._live.spare_bytes // 2  # each is copied again as it is given
                self._batches += block
                self._recorder.beat()
            _wait_for_quiet(self._seconds)
            self.feed(self._batches[-1:])
            return fetch()

        if self._recorder.loader is None:  # the job makes its batches itself
            return
        self._recorder.feed = loading
        for _ in range(BLOCK_STEPS):
            if not self._batches:
                yield from self._live.steps(1)
        if not self._batches:  # it no longer asks its loader
            self._recorder.feed = None
        self._blocks = len(self._batches) // self._block or blocks

    def feed(self, batches: list[Any]) -> None:
        """From now on, give the job `batches` in rotation, in place of its DataLoader's."""
        copies: dict[int, tuple[Any, float]] = {}

        def fresh(tensor: Any) -> Any:
            """Return a copy of a tensor, since a step may change it.

            On a GPU, an earlier copy is reused if it has not been changed.
            """
            copied, version = copies.get(id(tensor), (None, 0))
            if copied is None or not self._live.on_gpu or _version(copied) != version:
                copied = _clone(tensor)
                copies[id(tensor)] = copied, _version(copied)
            return copied

        if self._batches:
            rotation = itertools.cycle(batches)
            self._recorder.feed = lambda fetch: converted(next(rotation), fresh)

    def time_twice(self) -> Routine:
        """Time steps on new batches, and each again on the same batches. Return the pairs."""
        live, number, state = self._live, -1, dict[str, Any]()

        def measure(is_again: bool) -> Routine:
            """Time a block of steps, on new batches or on the previous block's."""
            nonlocal number, state
            if not is_again:
                number += 1
                if number % 2:  # so that a cost on every few steps does not keep to one side
                    yield from live.steps(1)
                state = random_state.get_state()
            random_state.set_state(state)  # a step may draw its own sizes
            self.feed(self._batches[number * self._block : (number + 1) * self._block])
            steps = yield from live.block(
                contextlib.nullcontext, Amount(1), Amount(BLOCK_STEPS - 1)
            )
            return statistics.fmean(step.step for step in steps)

        blocks = min((yield from self._recorder.team.gather(self._blocks)))
        times = yield from live.interleave((False, True), measure, 3 * self._seconds, 1, blocks)
        self.feed([self.usual_batch])
        return list(map(ReplayTime, times[False], times[True]))

    def by_threads(self, counts: list[int]) -> Routine:
        """Return a step's time on each thread count in `counts`, whose first is the job's own."""

        @contextlib.contextmanager
        def on(count: int) -> Iterator[None]:
            """Set the number of threads."""
            self._live.overrides.set_threads(count)
            if count < counts[0] and counts[0] > facts.usable_cores():
                _wait_for_quiet(0.5)  # the threads that are left over spin for a while
            yield

        times = yield from self._live.step_times({n: functools.partial(on, n) for n in counts})
        self._live.overrides.set_threads(counts[0])
        return [ThreadTime(count, statistics.median_high(times[count])) for count in counts]


def converted(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a deep copy of a batch with `convert` applied to each tensor.

    A batch that cannot be copied is returned as it is.
    """
    replacements = {id(t): convert(t) for t in tensors(batch) if hasattr(t, "clone")}
    try:
        return copy.deepcopy(batch, replacements)
    except Exception:
        return batch


def _clone(tensor: Any) -> Any:
    """Copy a tensor, keeping it pinned if it is."""
    # Asking whether it is pinned would initialize CUDA.
    is_pinned = sys.modules["torch"].cuda.is_initialized() and tensor.is_pinned()
    return tensor.clone().pin_memory() if is_pinned else tensor.clone()


def _version(tensor: Any) -> float:
    """Return a tensor's count of in-place changes, or NaN if it keeps none."""
    return math.nan if tensor.is_inference() else tensor._version


def _wait_for_quiet(longest_seconds: float) -> None:
    """Wait until this process and its children use almost no CPU, up to a limit."""
    deadline, before = time.monotonic() + longest_seconds, -1.0
    while time.monotonic() < deadline:
        used = time.process_time() + facts.children_seconds(os.getpid())
        if used - before < 0.015:
            return
        before = used
        time.sleep(0.1)
