"""Assign every moment of a trace's steps to a cause and to code.

A GPU kernel's time goes to the code that launched it. Idle time goes to what the thread that
launched the next kernel was doing meanwhile. So a host that waits for a busy GPU costs nothing.
"""

import itertools
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from slowbook.errors import BadInput
from slowbook_diagnose.traces import names, reading, steps
from slowbook_diagnose.traces.host import Activity, Host, RuntimeCall
from slowbook_diagnose.traces.idling import LONG_PAUSE, Pieces, computes_on_the_cpu, idle_pieces
from slowbook_diagnose.traces.inside.traced import (
    COMMUNICATING,
    COMPUTING,
    COPYING,
    IDLE,
    Charge,
    Kernel,
    TraceSummary,
)
from slowbook_diagnose.traces.lanes import bars
from slowbook_diagnose.traces.reading import FRAME, KERNEL, RUNTIME, GpuEvent, TraceEvents
from slowbook_diagnose.traces.spans import Spans

LONG_OPERATOR = 30  # µs. A CPU operator that takes longer is computing, not just being dispatched
LAUNCHING, HOST_WORK = "small_operators", "host_work"
_UNRECORDED = RuntimeCall(0, -np.inf, -np.inf, 0, -1)  # a launch from before the trace began


def analyse_trace(path: Path, whole: bool = False) -> TraceSummary:
    """Read a PyTorch profiler trace, and break down its step time by cause and by code.

    A trace with no step marks is split at each `optimizer.step()`, unless `whole` is true.
    """
    return TraceAnalyser(reading.read(path), path.name, whole).traced()


class TraceAnalyser:
    """Divides a trace's time among kernels, idle time and their causes."""

    def __init__(self, events: TraceEvents, name: str, whole: bool) -> None:
        self._facts, self._lacks = events.facts, ["end"] if events.is_cut_off else []
        self._steps, threads = steps.marked(events)
        if not (self._steps or whole):
            self._steps = steps.between_updates(threads[0])
            self._lacks += ["step marks"] if self._steps else []
        self._collectives = [
            (e[0], -e[1])
            for thread in threads
            for e in thread
            if e[3].startswith(names.HOST_COLLECTIVES)
        ]
        self._has_stacks = any(e[5] for thread in threads for e in thread[:1000])
        self._has_frames = any(e[2] == FRAME for thread in threads for e in thread)
        self._regions = Counter(
            e[3] for thread in threads for e in thread if e[3].startswith(names.COMPILED_REGION)
        )
        self._device: Any = max(events.devices, key=lambda n: len(events.devices[n]), default=None)
        work = events.devices.get(self._device, [])
        self._lacks += ["other GPUs"] if len(events.devices) > 1 else []
        # torch writes the GPU's events last, so a file that is cut off may have lost them all.
        if not work and (_uses_a_device(events, threads) or (events.is_cut_off and self._card())):
            self._lacks.append("kernels")
        elif not work and self._card():
            self._lacks.append("GPU")
        self._work: list[GpuEvent] = sorted(work, key=lambda event: event[:2])
        self._starts, self._ends = (np.array([e[n] for e in self._work]) for n in (0, 1))
        if events.is_cut_off and work:  # a step whose kernels are lost would look idle
            self._steps = [step for step in self._steps if step[1] <= self._ends.max()]
        spans = self._steps or [_whole_span(self._work, threads[0])]
        self._host = Host(threads)
        warming = steps.warming_up(self._host, spans, Spans(self._starts, self._ends))
        self._is_cold = warming == len(spans)
        if warming and not self._is_cold:
            self._steps = spans = spans[warming:]
            self._lacks.append("warm-up")
        self._window = Spans(*zip(*spans, strict=True))
        if not self._window.total:
            raise BadInput(f"The events of {name} take no time. Record a few whole steps.")
        self._per_step = 1e-6 / len(spans)
        self._launches = [self._host.launches.get(e[4], _UNRECORDED) for e in self._work]  # type: ignore[arg-type]
        self._charges: dict[tuple[str, str, int], float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)

    def traced(self) -> TraceSummary:
        """Return the trace's time breakdown, kernels, counts and timeline."""
        parts = np.array([_part_of(event[2], event[3]) for event in self._work], object)
        busy, exposed = Spans([], []), {}
        for part in (COMPUTING, COMMUNICATING, COPYING):
            part_spans = (
                Spans(self._starts[parts == part], self._ends[parts == part]) & self._window
            )
            exposed[part], busy = part_spans - busy, part_spans | busy
            self._charge_work(part, np.flatnonzero(parts == part), exposed[part])
        pieces = idle_pieces(self._host, self._window - busy, self._starts, self._launches)
        self._charge_idle(pieces, busy)
        collectives = self._collectives + [
            e[:2] for e in itertools.compress(self._work, parts == COMMUNICATING)
        ]
        communicating = Spans(
            [collective[0] for collective in collectives],
            [collective[1] for collective in collectives],
        )
        threads = sorted({0, *(launch.thread for launch in self._launches)})
        team = self._facts.get("distributedInfo")
        rank, size = (
            team.get(n) if isinstance(team, dict) else None for n in ("rank", "world_size")
        )
        return TraceSummary(
            device=str(self._card().get("name") or "a GPU with no name") if self._work else None,
            rank=rank if isinstance(rank, int) else None,
            world_size=size if isinstance(size, int) else None,
            steps=[1e-6 * (end - start) for start, end in self._steps],
            charges=self._merged_charges(),
            kernels=self._kernels(pieces),
            collective_seconds=(communicating & self._window).total * self._per_step,
            counts=dict(self._counts) | self._other_counts(parts == COMPUTING),
            timeline=bars(
                self._host, self._usual_step(), threads, exposed if self._work else {}, pieces
            ),
            lacks=self._lacks + self._what_it_lacks(),
            collectives_by_step=[
                1e-6 * float(communicating.between(*np.array(step)[:, None])[0])
                for step in self._steps
            ],
        )

    def _charge_work(self, part: str, places: np.ndarray, exposed: Spans) -> None:
        """Attribute one kind of GPU work, such as copying, to the code that launched it.

        `places` are the indices of those GPU events. Only time within `exposed` counts, and
        overlapping kernels share it.
        """
        shown = exposed.between(self._starts[places], self._ends[places])
        shown *= exposed.total / (shown.sum() or 1)
        attention = self._host.in_attention() if part == COMPUTING else set()
        major = self._card().get("computeMajor")
        has_tensor_cores = isinstance(major, int) and major >= 7
        causes = {
            name: _cause_of_work(part, name, has_tensor_cores)
            for name in {e[3] for e in self._work}
        }
        for place, time in zip(places.tolist(), shown.tolist(), strict=True):
            launch, name = self._launches[place], self._work[place][3]
            cause = "attention" if launch.operation in attention else causes[name]
            self._charges[part, cause, self._host.launching(launch.activity, name)] += time
            if cause == "transfer" and self._window.contain(self._starts[place]):
                self._counts[names.without_folders(name)] += 1e6 * self._per_step

    def _charge_idle(self, pieces: Pieces, busy: Spans) -> None:
        """Attribute the GPU's idle time to what the host (CPU) was doing meanwhile.

        Idle time that an earlier wait for the GPU caused, by emptying the GPU's queue, goes to that
        wait instead.
        """
        host, waits = self._host, self._waits()
        copying = {launch.activity for launch, _, is_a_copy in waits if is_a_copy}
        kinds = np.array(
            [self._cause_of_idling(d, n in copying) for n, d in enumerate(host.activities)], object
        )
        causes = kinds[pieces.activities]
        causes[(causes == LAUNCHING) & pieces.is_paused] = HOST_WORK
        if self._work:
            causes[(causes == LAUNCHING) & computes_on_the_cpu(host, pieces)] = "cpu_compute"
            in_driver = np.array(
                [steps.is_driver_work(activity.call) for activity in host.activities]
            )
            is_slow_call = in_driver[pieces.activities] & (pieces.periods > LONG_PAUSE)
            causes[(causes == LAUNCHING) & is_slow_call] = HOST_WORK
            if self._is_cold:
                causes[is_slow_call] = "startup"
        causes[(causes != "transfer") & pieces.is_stalled] = "stall"
        lengths, parts = pieces.lengths, np.full(len(causes), IDLE, object)
        if not self._work:
            is_inside = np.array([bool(activity.innermost) for activity in host.activities])[
                pieces.activities
            ]
            is_arithmetic = (causes == LAUNCHING) & is_inside & (lengths > LONG_OPERATOR)
            causes[is_arithmetic], parts[is_arithmetic] = "", COMPUTING
        elif waits:
            # Without a wait, the host would have been ahead of the GPU by as long as it waited.
            began, ended = (np.array([launch[n] for launch, _, _ in waits]) for n in (1, 2))
            latest = np.searchsorted(ended, pieces.starts, "right")  # from 1
            leads = np.concatenate([[0], busy.between(began, ended)])[latest]
            host_lengths = lengths * np.isin(causes, (LAUNCHING, HOST_WORK))
            before = np.cumsum(host_lengths) - host_lengths
            lost = np.clip(
                leads - before + before[np.searchsorted(latest, latest)], 0, host_lengths
            )
            by_wait = np.bincount(latest, lost, len(waits) + 1)[1:]
            for (launch, kind, _), time in zip(waits, by_wait.tolist(), strict=True):
                self._charges[IDLE, kind, launch.activity] += time
                self._counts[f"waits for {kind}"] += 1e6 * self._per_step
            lengths = lengths - lost
        for key, time in zip(
            zip(parts, causes, pieces.activities.tolist(), strict=True),
            lengths.tolist(),
            strict=True,
        ):
            self._charges[key] += time

    def _waits(self) -> list[tuple[RuntimeCall, str, bool]]:
        """List the CUDA calls that wait for the GPU, each with its cause and whether it copies."""
        copies = {
            e[4]: e[3] for e in self._work if names.TO_THE_GPU in e[3] or names.FROM_THE_GPU in e[3]
        }
        waits = []
        latest: dict[int, str] = {}  # each operation's latest copy
        for launch, link in self._host.calls:
            call = self._host.activities[launch.activity].call
            copy = latest[launch.operation] = copies.get(link) or latest.get(launch.operation, "")
            if names.ALLOCATES.match(call):
                waits.append((launch, "allocator", False))
            elif names.WAITS.match(call) or link in copies:
                kind = "transfer" if names.TO_THE_GPU in copy else "sync"
                waits.append((launch, kind, bool(copy)))
        waits = [wait for wait in waits if self._window.contain(np.array(wait[0].start))]
        return sorted(waits, key=lambda wait: wait[0].end)

    def _cause_of_idling(self, activity: Activity, is_copying: bool) -> str:
        """Classify why the GPU was idle, such as "input" or "sync", from the host's activity."""
        if activity.is_compiling:
            return "shapes"
        if names.ALLOCATES.match(activity.call):
            return "allocator"
        if is_copying or names.WAITS.match(activity.call):
            return "transfer" if is_copying else "sync"
        causes_by_part = {"data": "input", "checkpoint": "checkpoint"}
        causes_by_part |= {} if self._work else {"communication": "communication"}
        return causes_by_part.get(activity.phase, LAUNCHING)

    def _merged_charges(self) -> list[Charge]:
        """Total the trace's seconds per step by GPU state, cause, phase and code, largest first."""
        merged: dict[tuple[Any, ...], float] = defaultdict(float)
        for (part, cause, place), time in self._charges.items():
            activity = self._host.activities[place]
            phase = "communication" if part == COMMUNICATING else activity.phase
            if not phase and cause == "transfer":
                phase = "data"
            elif not phase and activity.operator and not (self._has_frames or self._has_stacks):
                phase = "forward" if part == COMPUTING or cause == LAUNCHING else "other"
            phase = phase or ("other" if any(activity) else "unexplained")
            merged[
                part,
                cause,
                phase,
                activity.location,
                activity.module,
                activity.operator or activity.within,
            ] += time
        rows = (Charge(*key, time * self._per_step) for key, time in merged.items() if time > 0)  # type: ignore[call-arg]
        return sorted(rows, key=lambda row: -row.seconds)

    def _kernels(self, pieces: Pieces) -> list[Kernel]:
        """Return each GPU kernel's calls and seconds per step, or each operator's on a CPU."""
        activities = self._host.activities
        calls = Counter[Any]()
        times = defaultdict[Any, float](float)
        within = self._window.between(self._starts, self._ends).tolist()
        for event, launch, time in zip(self._work, self._launches, within, strict=True):
            calls[event[3], activities[launch.activity].innermost] += 1 if time > 0 else 0
            times[event[3], activities[launch.activity].innermost] += time
        for place, time in enumerate(
            () if self._work else np.bincount(pieces.activities, pieces.lengths)
        ):
            if name := activities[place].innermost:
                calls[name, name] += self._host.calls_of.get(place, 0)
                times[name, name] += float(time)
        rows = (
            Kernel(
                names.without_folders(name),
                by,
                1e6 * self._per_step * calls[name, by],
                time * self._per_step,
            )
            for (name, by), time in times.items()
            if time
        )
        return sorted(rows, key=lambda row: -row.seconds)

    def _other_counts(self, is_computing: np.ndarray) -> dict[str, float]:
        """Return trace statistics, such as kernel launches per step, to support a diagnosis."""
        is_counted = is_computing.astype(bool) & self._window.contain(self._starts)
        lengths, host = (self._ends - self._starts)[is_counted], self._host
        allocating = {
            n for n, activity in enumerate(host.activities) if names.ALLOCATES.match(activity.call)
        }
        allocations = [
            launch.start for launch in host.launches.values() if launch.activity in allocating
        ]
        return {
            "launches": (len(lengths) or len(host.operations)) * 1e6 * self._per_step,
            "median kernel seconds": 1e-6 * float(np.median(lengths)) if len(lengths) else 0.0,
            "allocations": int(self._window.contain(np.array(allocations)).sum())
            * 1e6
            * self._per_step,
            "compiled regions": len(self._regions),
            "graph launches": float(
                any("GraphLaunch" in activity.call for activity in host.activities)
            ),
        }

    def _usual_step(self) -> tuple[float, float]:
        """Return the start and end of the step with the median length."""
        spans = sorted(self._steps, key=lambda step: step[1] - step[0])
        return spans[len(spans) // 2] if spans else (self._window.starts[0], self._window.ends[-1])

    def _card(self) -> dict[str, Any]:
        """Return the GPU's properties, as the trace records them."""
        cards = self._facts.get("deviceProperties")
        cards = (
            [card for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []
        )
        return next(
            (card for card in cards if card.get("id") == self._device), cards[0] if cards else {}
        )

    def _what_it_lacks(self) -> list[str]:
        """Return what the trace lacks, such as step marks or stacks."""
        is_unlaunched = (
            sum(launch is _UNRECORDED for launch in self._launches) > len(self._work) / 2
        )
        lacks = {
            "steps": not self._steps,
            "stacks": not (self._has_frames or self._has_stacks),
            "lines": self._has_frames,
            "launches": is_unlaunched,
        }
        return [name for name, is_lacking in lacks.items() if is_lacking]


def _uses_a_device(events: TraceEvents, threads: list[list[Any]]) -> bool:
    """Say whether the host's events show that the job ran on a GPU or another accelerator."""
    if any(category.endswith("_runtime") for category in events.categories):
        return True
    called = {(e[2] == RUNTIME, e[3]) for thread in threads for e in thread if e[2] != FRAME}
    return any(
        "Launch" in name if is_a_call else name.startswith("nccl:") for is_a_call, name in called
    )


def _whole_span(work: list[GpuEvent], main: list[Any]) -> tuple[float, float]:
    """Return the start and end of all the trace's work."""
    spans = [e[:2] for e in work] or [(e[0], -e[1]) for e in main if e[2] != FRAME] or [(0.0, 0.0)]
    return min(start for start, _ in spans), max(end for _, end in spans)


def _part_of(kind: str, name: str) -> str:
    """Say whether a GPU event is computing, communicating or copying."""
    if kind != KERNEL:
        return COPYING
    return COMMUNICATING if names.COLLECTIVE.match(name) else COMPUTING


def _cause_of_work(part: str, name: str, has_tensor_cores: bool) -> str:
    """Return the cause of slowness that a GPU kernel or copy counts towards, or an empty string."""
    if part == COMPUTING:
        return "precision" if has_tensor_cores and names.FLOAT32_PRODUCT.search(name) else ""
    if part == COPYING and names.BETWEEN_GPUS in name:
        return "peer_copies"
    if part == COPYING:
        return "transfer" if re.search(f"{names.TO_THE_GPU}|{names.FROM_THE_GPU}", name) else ""
    return "communication"
