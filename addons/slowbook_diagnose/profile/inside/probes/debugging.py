"""Note which tools for debugging are on, and time the step with each switched off."""

import contextlib
import functools
import os
import statistics
import sys
import tracemalloc
from collections.abc import Iterator
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import patching, stacks
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside import creation, statements
from slowbook_diagnose.profile.inside.evidence import (
    ANOMALY,
    BLOCKING,
    CPROFILE,
    PROFILER,
    TRACEMALLOC,
    DebugMode,
)
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.profile.inside.switches import NoAnomaly
from slowbook_diagnose.scripts.inside import hooks


class Debugging(Probe):
    def watch(self, live: LiveJob) -> None:
        """Wrap the functions that start each debugging tool, to note the line that starts it."""
        self._lines: dict[str, Location | None] = {}
        self._on: set[str] = set()  # during the timed steps
        self._live = live
        starts = {hooks.PROFILER_STARTED: PROFILER, hooks.ANOMALY_SET: ANOMALY}
        starts.update({"tracemalloc:start": TRACEMALLOC, "cProfile:Profile.enable": CPROFILE})
        for function, name in starts.items():
            patching.wrap(function, functools.partial(self._starting, name))
        self._started: set[str] | None = None  # since the last timed step

    def on_timed_step(self, live: LiveJob) -> None:
        """Note which debugging tools were on during this step."""
        import torch

        is_on = {
            ANOMALY: torch.is_anomaly_enabled(),
            PROFILER: torch.autograd._profiler_enabled(),  # noqa: SLF001
            TRACEMALLOC: tracemalloc.is_tracing(),
            CPROFILE: hasattr(sys.getprofile(), "enable"),  # torch's profiler sets one too
        }
        self._on |= {name for name in is_on if is_on[name]} | (self._started or set())
        self._started = set()

    def look(self, live: LiveJob) -> Routine:
        """Time the step with each debugging tool on and off."""
        lines = dict(self._lines)  # before we start any ourselves
        switches: dict[str, Any] = {ANOMALY: lambda: NoAnomaly().on(live)}
        switches.update({PROFILER: _no_recording, TRACEMALLOC: _no_tracemalloc})
        switches[CPROFILE] = _no_cprofile
        modes = []
        for name in sorted(self._on):
            variants = {"on": contextlib.nullcontext, "off": switches[name]}
            # A profiler's report may fall into any round, and is counted apart.
            of_rounds: Any = min if name == PROFILER else statistics.median_high
            times = yield from live.step_times(variants, with_wait=True)
            ratio = of_rounds(times["off"]) / of_rounds(times["on"])
            modes.append(DebugMode(name, lines.get(name), ratio))
        if live.on_gpu and os.environ.get(BLOCKING) == "1":
            script_statements = statements.of_file(live.job.start.target.path)
            naming = (
                s
                for s in script_statements
                if BLOCKING in [getattr(p, "value", None) for p in s.parts]
            )
            modes.append(
                DebugMode(BLOCKING, next((statement.location for statement in naming), None), None)
            )
        return modes

    def _starting(self, name: str, start: Any, *arguments: Any, **options: Any) -> Any:
        """Start a debugging tool, and note the line that did so."""
        if name != ANOMALY or next(iter(arguments), options.get("enabled")):
            # A scheduled profiler starts again at its step(), which is not the line to change.
            made_at = creation.latest.get("profiler") if name == PROFILER else None
            # Later, a block that turned it off only turns it back on.
            self._lines[name] = self._lines.get(name) or made_at or stacks.caller()
            self._live.has_own_profiler |= name == PROFILER
            if self._started is not None:
                self._started.add(name)
        return start(*arguments, **options)


@contextlib.contextmanager
def _no_recording() -> Iterator[None]:
    """Keep torch's profiler from recording, for the length of the block."""
    import torch

    torch.autograd._enable_record_function(False)  # noqa: SLF001
    yield
    torch.autograd._enable_record_function(True)  # noqa: SLF001


@contextlib.contextmanager
def _no_tracemalloc() -> Iterator[None]:
    """Stop tracemalloc for the length of the block."""
    frames = tracemalloc.get_traceback_limit()
    tracemalloc.stop()
    yield
    tracemalloc.start(frames)


@contextlib.contextmanager
def _no_cprofile() -> Iterator[None]:
    """Stop cProfile for the length of the block."""
    profile: Any = sys.getprofile()
    sys.setprofile(None)
    yield
    if hasattr(profile, "enable"):
        profile.enable()
