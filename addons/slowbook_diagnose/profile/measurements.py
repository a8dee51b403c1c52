"""Quantities derived from one rank's recording, from which the causes of slowness are found."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from slowbook.records.location import Location
from slowbook.records.passes import Operator
from slowbook.records.steps import Step
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.breakdown import Breakdown, RarePhase
from slowbook_diagnose.profile.inside.evidence import Rate
from slowbook_diagnose.profile.inside.recording import Recording
from slowbook_diagnose.profile.inside.timeline import HELD_OUT, WAITING, LineTime, Place
from slowbook_diagnose.traces.inside.traced import COMPUTING, Kernel, TraceSummary
from slowbook_diagnose.training.inside.outline import (
    BETWEEN_EPOCHS,
    CHECKPOINT,
    END,
    STARTUP,
    VALIDATION,
    Outline,
)
from slowbook_diagnose.training.whole_run import Seconds, estimated, is_timed


class Measurements:
    """One rank's measurements. Seconds are for one step, unless a name says otherwise."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.evidence, self.loader = recording, recording.evidence, recording.loader
        self.operators, traced = self.evidence.operators, recording.traced
        self.gpu_busy_seconds = traced.seconds_in(COMPUTING) if traced else None
        if traced:
            self.operators = _gpu_operators(traced)
        self.in_process, self.in_a_worker, _ = self.evidence.loader_alone
        self.workers = self.loader.num_workers if self.loader else 0
        self.made_at = self.loader.made_at if self.loader else None
        self.ranks = [self]  # the measurements of all the job's ranks
        self.drift = thresholds.GPU_DRIFT if recording.on_gpu else thresholds.CPU_DRIFT

    @cached_property
    def steps(self) -> list[Step]:
        """The timed steps in which nothing was compiled."""
        counts, steps = self.recording.compiles[len(self.recording.warmup) :], self.recording.steps
        return [step for n, step in enumerate(steps) if counts[n] == counts[n + 1]] or steps

    @cached_property
    def step(self) -> float:
        """The mean time of a step, without the wait for its batch."""
        return statistics.fmean(step.step for step in self.steps)

    @cached_property
    def ordinary_wait(self) -> float:
        """The mean wait for a batch, in steps where no epoch starts or ends."""
        waits = [step.wait for step in self.steps if not step.restart]
        return statistics.fmean(waits) if waits else 0.0

    @cached_property
    def epoch_start(self) -> float:
        """The extra wait for data at an epoch's end and start, averaged over its steps."""
        steps = [step for step in self.recording.warmup + self.steps if step.restart]
        if self.loader and self.loader.persistent_workers and not steps:
            return 0.0  # the first epoch's start is the only one that starts workers
        steps = steps or [self.recording.first]
        extra = sum(step.wait - self.ordinary_wait for step in steps)
        epochs = max(1, sum(step.new_epoch for step in steps))
        return max(0.0, extra / epochs / (self.recording.epoch_steps or math.inf))

    @property
    def wait(self) -> float:
        """The mean wait for data, including a step's share of starting an epoch."""
        return self.ordinary_wait + self.epoch_start

    @cached_property
    def avoidable_wait(self) -> float:
        """The seconds of a step's wait for data that preloading the batches removes.

        A GPU may be busy during the rest of the wait.
        """
        saved = self.wait + self.step - self.replayed + self.drift * self.total
        return min(self.wait, max(saved, 0.0))

    @property
    def avoidable_restart(self) -> float:
        """The seconds per step spent restarting the DataLoader that preloading would remove."""
        return min(self.restart, self.avoidable_wait)

    @property
    def restarts_every_step(self) -> bool:
        """Whether the job makes a new loader iterator for every step."""
        batches = (self.loader and self.loader.batches) or 0
        return self.recording.epoch_steps == 1 and batches > 2 * self.recording.batches_a_step

    @cached_property
    def restart(self) -> float:
        """The seconds spent starting the DataLoader's workers, averaged over an epoch's steps."""
        if self.restarts_every_step:
            in_process = self.in_process
            loading = statistics.median(in_process.seconds) if in_process else 0.0
            return max(0.0, self.epoch_start - loading * self.recording.batches_a_step)
        if not (self.loader and self.workers) or self.loader.persistent_workers:
            return 0.0
        in_process = self.in_process
        if not (in_process and self.in_a_worker):
            return self.epoch_start
        loading = max(0.0, in_process.start_seconds - self.ordinary_wait)
        return max(0.0, self.epoch_start - loading / (self.recording.epoch_steps or math.inf))

    @property
    def recompiles(self) -> int:
        """The number of graphs that were compiled after the first step."""
        return self.recording.compiles[-1] - self.recording.compiles[0]

    @cached_property
    def compiling(self) -> float:
        """The mean time that a step loses to recompiling."""
        counts, steps = self.recording.compiles, self.recording.warmup + self.recording.steps
        extra = [step.step - self.step for n, step in enumerate(steps) if counts[n] < counts[n + 1]]
        # One recompilation is how torch.compile learns that a size varies, and is warm-up.
        return max(0.0, sum(extra)) / len(steps) if len(extra) > 1 else 0.0

    @property
    def total(self) -> float:
        """A step's time, with its wait for data and its recompiling."""
        return self.wait + self.step + self.compiling

    @cached_property
    def breakdown(self) -> Breakdown:
        """The time breakdown, by phase and by line."""
        return Breakdown(self.recording.timeline, self.wait, self.recording.traced, self._rare())

    def _rare(self) -> dict[str, RarePhase]:
        """Return how often validation and checkpoints happen, and their seconds by line.

        Both come from a full or dry run.
        """
        outline, rare = self.recording.outline, {}
        for kind in (VALIDATION, CHECKPOINT):
            parts = [part for part in outline.parts if part.kind == kind] if outline else []
            moments = [
                moment for moment in self.recording.rest.moments if moment.place.phase == kind
            ]
            sampled = sum(moment.seconds for moment in moments)
            if outline and parts and sampled:
                scale = sum(part.seconds for part in parts) / sampled / outline.steps
                seconds = {moment.place: moment.seconds * scale for moment in moments}
                times = max(parts, key=lambda part: part.seconds).times
                rare[kind] = RarePhase(outline.steps / times, seconds)
        return rare

    @property
    def reached(self) -> int:
        """The number of the last step that was timed."""
        return 1 + len(self.recording.warmup) + len(self.recording.steps)

    @cached_property
    def whole_run(self) -> Seconds | None:
        """The estimated seconds in each part of the whole run, such as start-up, if known."""
        return self.recording.outline and self.run_of(self.recording.outline, 1.0)

    def run_of(self, outline: Outline, step_ratio: float) -> Seconds:
        """Estimate the seconds in each part of a whole run, such as start-up and validation.

        `outline` describes the run's structure. The step time is multiplied by `step_ratio`.
        """
        # An epoch's start is counted with the outline, unless the timed steps held some.
        between = [part for part in outline.parts if part.kind == BETWEEN_EPOCHS]
        is_counted = any(not is_timed(outline, part, self.reached) for part in between)
        step = self.total - self.epoch_start if is_counted else self.total
        parts = estimated(outline, step * step_ratio, self.reached)
        # Line coverage slows a loop of Python down, and a cold cache slows the first start.
        # So the start-up is at most the timed one, plus any work that a fix has moved there.
        first, original = self.recording.first, self.recording.outline or outline
        timed = first.wait + first.step + first.validation + first.checkpoint
        moved = max(0.0, parts[STARTUP] - estimated(original, 0.0, self.reached)[STARTUP])
        parts[STARTUP] = min(parts[STARTUP], timed + moved)
        return parts

    @property
    def steady_part(self) -> float:
        """The share of the whole run that is neither its start-up nor its end."""
        whole = self.whole_run
        return 1 - (whole[STARTUP] + whole[END]) / (sum(whole.values()) or 1) if whole else 1.0

    @cached_property
    def whole(self) -> float:
        """A step's time, including its share of validation and checkpoints."""
        return self.breakdown.step_seconds or self.total

    @property
    def waiting(self) -> float:
        """The share of its time in which this rank waits for another."""
        traces = [rank.recording.traced for rank in self.ranks if rank.recording.traced]
        if not self.recording.traced:
            return self.breakdown.share(WAITING)
        least = min(trace.collective_seconds for trace in traces)
        return self.share(self.recording.traced.collective_seconds - least)

    def share(self, seconds: float) -> float:
        """Convert seconds in a step to a share of the step, from 0 to 1."""
        return min(1.0, max(0.0, seconds / self.whole))

    @cached_property
    def replayed(self) -> float:
        """A step's time on preloaded batches, or its usual time if it was not replayed."""
        return statistics.fmean([replay.first for replay in self.evidence.replay] or [self.step])

    @property
    def replay_in_words(self) -> str:
        """A sentence that compares the step time on preloaded batches with the usual time."""
        if not self.evidence.replay:
            return "The step was not run on batches that were loaded beforehand"
        ratio = self.replayed / (self.wait + self.step)
        text = f"On batches that were loaded beforehand, a step took {ratio:.2f}× the time"
        expected = self.step / (self.wait + self.step)
        if abs(ratio - expected) < thresholds.SURPRISE:
            return text
        how = "faster" if ratio < expected else "slower"
        return (
            f"{text}; the wait alone gives {expected:.2f}×, so the rest of the step ran {how} too"
        )

    @property
    def quiet_step(self) -> float:
        """A step's estimated time when no DataLoader competes with it in the background."""
        # A progress bar has a thread too, so a DataLoader with no workers needs more evidence.
        # And where no batch is ever waited for, replay has stopped nothing: any gain is drift.
        beside = self.workers or (self.wait and not self.loader) or self.lines("thread")
        if not (beside and self.recording.background):
            return self.step
        return self.step - min(max(0.0, self.step - self.replayed), self.loading + self.restart)

    @property
    def loading(self) -> float:
        """The most that a loader could slow a step by: twice the CPU time that it uses."""
        in_process = self.in_process
        return (
            2 * in_process.cpu_seconds * self.recording.batches_a_step if in_process else math.inf
        )

    @cached_property
    def planning(self) -> float:
        """The seconds that a step spends planning or tuning kernels for new input shapes.

        It is measured as the time saved when a step runs again on the same shapes.
        """
        gains = [(first - again) / self.replayed for first, again in self.evidence.replay]
        error = statistics.stdev(gains) / math.sqrt(len(gains)) if len(gains) > 2 else 0.15
        gain = statistics.fmean(gains or [0.0])
        # Where the batches are all of one shape, a small gain is more likely a warm cache.
        least = 0.0 if self.recording.distinct_shapes > 2 else 0.2
        if least and len(gains) <= 2:  # a large gain may be a cost paid every few steps
            return 0.0
        # A gain that is larger than the model's whole time comes from some rare cost beside it.
        beside = self.breakdown.share("other") * self.whole / self.step if self.step else 0.0
        is_possible = gain < 1 - beside + self.drift
        return (
            gain * self.quiet_step
            if is_possible and gain > max(thresholds.REPLAY_ERRORS * error, least)
            else 0.0
        )

    @cached_property
    def thread_ratios(self) -> dict[int, float]:
        """The step time on each smaller thread count, divided by that on the job's own count.

        All are measured on preloaded batches.
        """
        if not self.evidence.fewer_threads:
            return {}
        as_it_is, *fewer = self.evidence.fewer_threads
        # Changing the count may disturb the threads in the next measurement.
        usual = min(as_it_is.seconds, (1 + thresholds.CPU_DRIFT) * self.replayed)
        return {timing.threads: timing.seconds / usual for timing in fewer}

    @property
    def busy_threads(self) -> int:
        """The number of CPU threads that compute.

        A GPU job counts as one, unless its threads outnumber the cores.
        """
        return (
            1
            if self.recording.on_gpu and self.recording.threads <= self.recording.cores
            else self.recording.threads
        )

    @property
    def has_too_many_threads(self) -> bool:
        """Whether compute threads and workers together outnumber the cores."""
        return self.busy_threads > 1 and self.busy_threads + self.workers > self.recording.cores

    @cached_property
    def crowding(self) -> float:
        """The seconds that a step loses because background loading competes for the CPU."""
        return self.beyond_drift(min(self.step - self.quiet_step, self.loading))

    def beyond_drift(self, lost: float) -> float:
        """Return `lost` seconds, or 0 if drift in the machine's speed could explain that loss."""
        return lost if lost > self.drift * self.total else 0.0

    @property
    def held_out_restart(self) -> float:
        """The share of the time spent restarting the validation loader's workers on each pass."""
        held = self.recording.held_out
        if not (held and held.loader.num_workers) or held.loader.persistent_workers:
            return 0.0
        return held.starting * self.breakdown.share(HELD_OUT)

    @property
    def epochs(self) -> float:
        """The number of epochs that the job runs, or 0 if that is not known."""
        outline, steps = self.recording.outline, self.recording.epoch_steps
        return outline.steps / steps if outline and steps else 0.0

    @property
    def has_room_for_activations(self) -> bool:
        """Whether the activations would fit easily without gradient checkpointing."""
        saved = self.evidence.calls.saved_bytes
        return 0 < thresholds.ACTIVATIONS_MARGIN * saved <= self.recording.free_bytes

    @property
    def checkpointing_lines(self) -> list[Location]:
        """The user's lines that call torch's `checkpoint`."""
        lines = self.breakdown.shares_by(lambda place: place.location, "forward")
        return [at for at in lines if at and re.search(r"\bcheckpoint\(", self.source(at))]

    def rate_of(self, phase: str) -> Rate | None:
        """Return the trainer's setting for how often a phase happens, such as `eval_steps`.

        Return None if it has no such setting.
        """
        return next((rate for rate in self.evidence.rates if rate.phase == phase), None)

    def source(self, line: Location | None) -> str:
        """Return the source code of one of the user's lines, or "" if it was not recorded."""
        timelines = (self.recording.timeline, self.recording.rest)
        texts = (timeline.sources.get(f"{line.path}:{line.line}") for timeline in timelines if line)
        return next(filter(None, texts), "")

    def lines(self, during: str) -> list[LineTime]:
        """Return each source line's time in a phase, or in background work such as "worker"."""
        line_times = [
            LineTime(during, place.location._replace(in_library=_is_idle(place)), s, place.within)
            for place, s in self.breakdown.seconds.items()
            if place.location and place.phase == during
        ]
        evidence = self.evidence
        beside = [*self.recording.other_threads, *evidence.workers, *evidence.loader_alone.lines]
        return line_times + [line for line in beside if line.during == during]


def least_waiting(recordings: Sequence[Recording]) -> Measurements:
    """Return the measurements of the rank that waits least, and so sets the job's pace."""
    ranks = list(map(Measurements, recordings))
    for rank in ranks:
        rank.ranks = ranks
    return min(ranks, key=lambda rank: rank.waiting)


def _gpu_operators(traced: TraceSummary) -> list[Operator]:
    """Total a trace's GPU kernels by the torch operator that launched them."""
    by_name: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in traced.kernels:
        by_name[kernel.operator or kernel.name].append(kernel)
    return [
        Operator(
            name, name, sum(k.calls for k in name_times), 0.0, sum(k.seconds for k in name_times)
        )
        for name, name_times in by_name.items()
    ]


def _is_idle(place: Place) -> bool:
    """Say whether a sampled line of the user's only asks for a batch, which a library makes."""
    return place.is_fetch and place.location == place.loop_line


def busiest(lines: Iterable[LineTime]) -> Location | None:
    """Return the source line with the most time, within the function with the most time."""
    by_function: dict[tuple[str, str], float] = defaultdict(float)
    by_line: dict[Location, float] = defaultdict(float)
    for line in lines:
        by_function[line.location.path, line.location.function] += line.seconds
        by_line[line.location] += line.seconds
    return max(
        by_line, key=lambda at: (by_function[at.path, at.function], by_line[at]), default=None
    )
