"""Sample the stacks of a DataLoader's workers, which write what they see to files."""

import contextlib
import glob
import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from typing import Any, cast

from slowbook.records.location import Location
from slowbook.worker import patching, stacks
from slowbook.worker.process import scratch
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside import timer
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.phases import innermost
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.profile.inside.sampler import snapshot
from slowbook_diagnose.profile.inside.timeline import LineTime
from slowbook_diagnose.scripts.inside import hooks

INTERVAL_SECONDS = 0.004
_FETCHING = os.path.join("_utils", "fetch.py")


class Workers(Probe):
    """Samples the loader's workers. Those that are forked after `watch` inherit the sampler."""

    def watch(self, live: LiveJob) -> None:
        """Wrap the DataLoader workers' main loop to sample it, and note any pinning to cores."""
        self._last, self._has_fetched = 0.0, False
        # A spawned worker is sent the function by its name, and so gets torch's own.
        patching.wrap(hooks.WORKER_LOOP, self._sampled_loop)
        patching.wrap("os:sched_setaffinity", self._pinning)

    def look(self, live: LiveJob) -> Routine:
        """Sample the DataLoader workers' stacks, and return the time at each source line.

        Sampling lasts for some steps, or for a whole epoch if that is short.
        """
        if not getattr(live.loader, "num_workers", 0):
            return None
        epoch_steps = live.recorder.epoch_steps() or 0
        is_short = epoch_steps * live.step_seconds < live.seconds / 2
        with self._sampling() as lines:
            yield from live.steps(2 + epoch_steps if is_short else 2, live.seconds / 5)
        return lines

    @property
    def _switch(self) -> str:
        """The path of a file whose existence tells the DataLoader workers to sample stacks."""
        return os.path.join(scratch.folder(), "sampling")

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[list[LineTime]]:
        """Have the DataLoader workers sample their stacks during the block.

        Yield a list that is filled with each source line's time when the block ends.
        """
        line_times: list[LineTime] = []
        open(self._switch, "w").close()
        for child in multiprocessing.active_children():
            # The signal tells a worker that is already running to start sampling.
            with contextlib.suppress(ProcessLookupError):
                os.kill(cast(int, child.pid), timer.SIGNAL)
        yield line_times
        os.remove(self._switch)
        totals: dict[tuple[str, Location, str], float] = {}
        for path in glob.glob(os.path.join(glob.escape(scratch.folder()), "samples-*")):
            with open(path) as file:
                for during, at, within, seconds in (json.loads(r) for r in file if r[-1] == "\n"):
                    key = during, Location(*at), within
                    totals[key] = totals.get(key, 0.0) + seconds
        line_times += [
            LineTime(during, at, s, within) for (during, at, within), s in totals.items()
        ]

    def _sampled_loop(self, worker_loop: Any, *arguments: Any, **options: Any) -> None:
        """Run a DataLoader worker's main loop, with a timer that samples its stack."""
        self._timer = timer.Timer(self._sample)
        self._has_fetched = not os.path.exists(self._switch)
        if not self._has_fetched:
            self._schedule()
        worker_loop(*arguments, **options)

    def _pinning(self, pin: Any, *arguments: Any) -> None:
        """Set the CPU affinity, and note the line that did so."""
        pin(*arguments)
        line = stacks.caller()
        if line:
            self._write("pinning", line, "", 0.0)

    def _schedule(self) -> None:
        """Set the timer for the next sample."""
        self._last = time.perf_counter()
        self._timer.ring_in(INTERVAL_SECONDS)

    def _sample(self, number: int, frame: Any) -> None:
        """Write the worker's current line, and the time since the last sample, to its file."""
        if not os.path.exists(self._switch):
            return
        # A signal waits for a long call to end, so a sample stands for all the time since the last.
        seconds = time.perf_counter() - self._last if self._last else 0.0
        stack = snapshot(frame)
        names = [code.co_name for code, _ in stack]
        # A fork keeps its parent's stack, which is left out. It is all that an ending worker has.
        stack = stack[: names.index("_worker_loop") + 1] if "_worker_loop" in names else ()
        fetching = any(code.co_filename.endswith(_FETCHING) for code, _ in stack)
        self._has_fetched |= fetching
        if stack and (fetching or not self._has_fetched):
            line, within = innermost(stack)
            at = line or stacks.location(*stack[0])
            self._write("worker" if fetching else "restart", at, within, seconds)
        self._schedule()

    def _write(self, *row: Any) -> None:
        """Append a row to this process's file of samples."""
        with open(os.path.join(scratch.folder(), f"samples-{os.getpid()}"), "a") as file:
            print(json.dumps(row), file=file)
