"""Anomaly detection, a profiler or blocking launches were left on."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import sys
import tracemalloc
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found
from ..diagnose.job import statements
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation
from ..records.location import Location
from ..worker import patching, stacks
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch

ANOMALY, PROFILER, TRACEMALLOC = "anomaly detection", "torch's profiler", "tracemalloc"
CPROFILE, BLOCKING = "cProfile", "CUDA_LAUNCH_BLOCKING"


class Mode(NamedTuple):
    name: str
    turned_on_at: Location | None
    ratio_without: float | None  # None where it cannot be switched off


class NoAnomaly(NamedTuple):
    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        import torch

        before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        torch.set_anomaly_enabled(False)
        # The job may turn it on in each step.
        with patching.replaced(torch, "set_anomaly_enabled", lambda *_, **__: None):
            yield
        torch.set_anomaly_enabled(*before)


class Debugging(Cause):
    kind = "debugging"
    explains = ("small_operators", "bookkeeping", "optimizer", "growth")

    def watch(self, lab: Lab) -> None:
        self._lines: dict[str, Location | None] = {}
        self._on: set[str] = set()  # in the timed stretch
        self._lab = lab
        patching.wrap("torch:set_anomaly_enabled", self._setting_anomaly)
        starts = {"torch.autograd.profiler:profile._start_trace": PROFILER}
        starts.update({"tracemalloc:start": TRACEMALLOC, "cProfile:Profile.enable": CPROFILE})
        for function, name in starts.items():
            patching.wrap(function, functools.partial(self._starting, name))
        self._profiler_made_at: Location | None = None
        patching.wrap("torch.profiler:profile.__init__", self._making_profiler)
        lab.on_timed_step.append(self._note_what_is_on)
        self._started: set[str] | None = None  # since the last timed step

    def look(self, lab: Lab) -> Routine:
        lines = dict(self._lines)  # before we start any ourselves
        switches: dict[str, Any] = {ANOMALY: lambda: NoAnomaly().on(lab)}
        switches.update({PROFILER: _no_recording, TRACEMALLOC: _no_tracemalloc})
        switches[CPROFILE] = _no_cprofile
        modes = []
        for name in sorted(self._on):
            variants = {"on": contextlib.nullcontext, "off": switches[name]}
            # A profiler's report may fall into any round, and is counted apart.
            of_rounds = min if name == PROFILER else statistics.median_high
            times = yield from lab.alternate(variants, lambda s: s.wait + s.step, of_rounds)
            modes.append(Mode(name, lines.get(name), times["off"] / times["on"]))
        if lab.on_gpu and os.environ.get(BLOCKING) == "1":
            own = statements.of_file(lab.job.start.target.path)
            naming = (s for s in own if BLOCKING in [getattr(p, "value", None) for p in s.parts])
            modes.append(Mode(BLOCKING, next((each.location for each in naming), None), None))
        return modes

    def weigh(self, seen: Observation, evidence: list[Mode] | None) -> Found | None:
        found = [self._weighed(seen, mode) for mode in evidence or ()]
        return max(found, key=lambda each: each.share, default=None)

    def fixes(
        self, seen: Observation, evidence: list[Mode] | None, found: Found | None
    ) -> list[Candidate]:
        return [
            Candidate(
                "anomaly detection off",
                1 - self._weighed(seen, mode).share,
                f"Turn anomaly detection off, at {mode.turned_on_at}.",
                switch=NoAnomaly(),
                write=functools.partial(_write, mode.turned_on_at),
            )
            for mode in evidence or ()
            if mode.name == ANOMALY
        ]

    def _weighed(self, seen: Observation, mode: Mode) -> Found:
        if mode.ratio_without is None:
            share = seen.share(seen.step - (seen.gpu_busy_seconds or seen.step))
            told = "The host waits for each kernel, and the GPU is idle for that share of the time."
        else:
            share = seen.share(seen.total * (1 - mode.ratio_without))
            told = f"With it switched off, a step took {mode.ratio_without:.2f}× the time."
        if mode.name == PROFILER:  # starting, stopping and reading it are not switched off
            in_it = seen.account.shares_by(lambda place: place.within, "other")
            handling = sum(in_it[name] for name in in_it if name.endswith("(torch profiler)"))
            share = max(share, handling + share * (1 - handling))
            told += f" Starting, stopping and reading it takes {handling:.0%} of the time."
        remedy = "turn it off, and on again only while you are looking for a fault"
        return Found(self.kind, share, mode.turned_on_at, f"leaving {mode.name} on", told, remedy)

    def _note_what_is_on(self) -> None:
        import torch

        is_on = {
            ANOMALY: torch.is_anomaly_enabled(),
            PROFILER: torch.autograd._profiler_enabled(),  # noqa: SLF001
            TRACEMALLOC: tracemalloc.is_tracing(),
            CPROFILE: hasattr(sys.getprofile(), "enable"),  # torch's profiler sets one too
        }
        self._on |= {name for name in is_on if is_on[name]} | (self._started or set())
        self._started = set()

    def _starting(self, name: str, start: Any, *arguments: Any, **options: Any) -> Any:
        self._note_start(name)
        return start(*arguments, **options)

    def _making_profiler(self, construct: Any, *arguments: Any, **options: Any) -> None:
        """One with a schedule starts again at its step(), which is not the line to change."""
        self._profiler_made_at = stacks.caller()
        construct(*arguments, **options)

    def _note_start(self, name: str) -> None:
        made_at = self._profiler_made_at if name == PROFILER else None
        self._lines[name] = made_at or stacks.caller()
        self._lab.has_own_profiler |= name == PROFILER
        if self._started is not None:
            self._started.add(name)

    def _setting_anomaly(self, set_enabled: Any, enabled: bool, *rest: Any, **options: Any) -> None:
        if enabled:
            self._note_start(ANOMALY)
        set_enabled(enabled, *rest, **options)


def _write(turned_on_at: Location | None, patch: Patch) -> None:
    if patch.calls(turned_on_at, "set_detect_anomaly|set_anomaly_enabled"):
        patch.call(turned_on_at, r"set_\w*anomaly\w*").set("mode", True, False, position=0)
    elif patch.calls(turned_on_at, "detect_anomaly"):
        call = patch.call(turned_on_at, "detect_anomaly")
        call.source.need_import("torch")
        call.source.replace(call.node, "torch.autograd.set_detect_anomaly(False)")
    else:
        patch.set_for_trainer("Trainer", "detect_anomaly", True, False)


@contextlib.contextmanager
def _no_recording() -> Iterator[None]:
    import torch

    torch.autograd._enable_record_function(False)  # noqa: SLF001
    yield
    torch.autograd._enable_record_function(True)  # noqa: SLF001


@contextlib.contextmanager
def _no_tracemalloc() -> Iterator[None]:
    frames = tracemalloc.get_traceback_limit()
    tracemalloc.stop()
    yield
    tracemalloc.start(frames)


@contextlib.contextmanager
def _no_cprofile() -> Iterator[None]:
    profile: Any = sys.getprofile()
    sys.setprofile(None)
    yield
    if hasattr(profile, "enable"):
        profile.enable()
