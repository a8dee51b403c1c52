"""Time the unchanged job while sampling its stack, then record every torch call in a few steps."""

import math
import statistics
import sys
from collections.abc import Callable
from typing import Any

from slowbook.records.steps import Step
from slowbook.worker.process.failures import BadSetting
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside import loaders
from slowbook_diagnose.profile.inside.call_tree import sampled_stacks
from slowbook_diagnose.profile.inside.collectives import Collectives
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.origins import OriginWatch
from slowbook_diagnose.profile.inside.placing import Placer, sources
from slowbook_diagnose.profile.inside.recording import Recording
from slowbook_diagnose.profile.inside.sampler import Sample
from slowbook_diagnose.profile.inside.timeline import Timeline

WARMUP_STEPS, TIMED_STEPS = 3, 30
MOST_FOLLOWED_STEPS = 12
STRIDES = 10  # in the timed steps. After each, the ranks agree whether to go on
FEWEST_STEPS = 5  # of a script: its first, one to warm up, two to time and one to follow
TOO_SHORT = "The job ends after {} steps, and a diagnosis needs {} or more. Give it more epochs."
FEWEST_SLOW_STEPS = 4  # after the first: one to warm up, two to time and one to follow
TOO_SLOW = (
    "A step takes {:.3g} s, and the time breakdown needs {} of them. Give --budget {:.0f} "
    "for that, or about {:.0f} to try fixes too."
)
FOLLOWING = "following calls"


class StepProfiler:
    """Warms the job up, times and samples its steps, and records every torch call in a few."""

    def __init__(self, live: LiveJob, may_follow: bool, on_timed_step: Callable[[], None]) -> None:
        self._live, self._may_follow, self._on_timed_step = live, may_follow, on_timed_step
        self._collectives, self._origins = Collectives(live), OriginWatch()
        self.batches = loaders.BatchWatch(live.recorder)
        self._compiles: list[int] = []
        self._numbers: list[int] = []  # of the steps that were timed, as the recorder counts
        self._validations: list[Any] = []
        live.recorder.validations = self._validations

    def record(self, budget: float) -> Routine:
        """Warm up, time and sample the job's steps, and return the recording.

        The extra measurements (probes) are added to it later.
        """
        import torch

        live, job, recorder = self._live, self._live.job, self._live.recorder
        first = yield from job.first_step()
        if live.steps_left + 1 < FEWEST_STEPS:
            raise BadSetting(TOO_SHORT.format(job.start.span.most_steps, FEWEST_STEPS))
        self._compiles.append(_graphs_compiled())
        most = max(1, self._part_of_rest(8))
        warming = live.steps(WARMUP_STEPS, live.seconds / 10, live.seconds / 2, most)
        warmup = yield from self._noting(warming)
        self.batches.shapes.clear()
        team, pace = recorder.team, statistics.median(step.wait + step.step for step in warmup)
        if pace * FEWEST_SLOW_STEPS > budget and not self._compiles[-1]:
            needed = math.ceil(pace * FEWEST_SLOW_STEPS)
            raise BadSetting(TOO_SLOW.format(pace, FEWEST_SLOW_STEPS, needed, 20 * needed))
        live.step_seconds = pace
        stride = yield from team.agree(max(1, int(live.seconds / STRIDES / max(pace, 1e-3))))
        self._collectives.forget()
        left = pace * live.steps_left if team.size == 1 else math.inf  # ranks share one tick
        with live.sampler.sampling(left) as samples, team.in_strides(stride):
            steps = yield from self._noting(self._run_timed_steps(), timed=True)
        epoch_steps, distinct_shapes = recorder.epoch_steps(), len(self.batches.shapes)
        live.set_pace(_pace(steps))
        yield from self._build_timeline(samples, steps)
        return Recording(
            first=first,
            warmup=warmup,
            steps=steps,
            compiles=self._compiles,
            distinct_shapes=distinct_shapes,
            epoch_steps=epoch_steps,
            batches_a_step=recorder.batches_a_step,
            background=recorder.background,
            threads=torch.get_num_threads(),
            threads_set_at=live.overrides.threads_set_at,
            threads_constant=live.overrides.threads_constant,
            held_out=self.batches.held_out(live.overrides),
            cores=live.cores,
            on_gpu=live.on_gpu,
            capability=recorder.device.describe().capability or [],
            timeline=live.timeline,
            marked_by=job.runner.marked_by or "",
            rank=team.rank,
            loader=None if live.loader is None else loaders.describe(live.loader, live.overrides),
            other_threads=list(live.sampler.other_threads),
            origins=self._origins.found(live.models),
        )

    def resume(self, earlier: Recording) -> Routine:
        """Prepare a relaunched job for the remaining measurements, reusing the earlier timings."""
        live = self._live
        yield from live.job.first_step()
        live.timeline = earlier.timeline
        live.set_pace(_pace(earlier.steps))
        self._on_timed_step()
        if earlier.timeline.operations and self._may_follow:
            yield from self._follow(most=1)
        else:
            with live.noting_models():
                yield from live.steps(1)
        return earlier

    def _part_of_rest(self, parts: int) -> float:
        """Return the script's remaining steps divided by `parts`, or infinity with no limit."""
        left = self._live.steps_left
        return left if math.isinf(left) else left // parts

    def _run_timed_steps(self) -> Routine:
        """Run the steps that are timed and sampled, and return them."""
        live, compiles = self._live, self._compiles
        most = live.steps_left - min(max(1, self._part_of_rest(4)), 4 * MOST_FOLLOWED_STEPS)
        steps = yield from live.steps(TIMED_STEPS, live.seconds, 1.5 * live.seconds, most)
        # A compilation can fill all the time, and leave no ordinary step to go by.
        fewest = 2 if live.is_slow and not compiles[-1] else 4
        while len(steps) < min(most, 60 if compiles[-4:][0] < compiles[-1] else fewest):
            steps += yield from live.steps(1)
        return steps

    def _noting(self, routine: Routine, timed: bool = False) -> Routine:
        """Drive a generator that runs steps, and count the compiled graphs after each step.

        If `timed`, also record each step's number and call the `on_timed_step` callback.
        """
        next(routine)
        while True:
            step = yield
            self._compiles.append(_graphs_compiled())
            if timed:
                self._numbers.append(self._live.recorder.count - 1)
                self._on_timed_step()
                self._live.recorder.began = self._live.recorder.clock()  # not the job's time
            try:
                routine.send(step)
            except StopIteration as stop:
                return stop.value

    def _build_timeline(self, samples: list[Sample], steps: list[Step]) -> Routine:
        """Record the torch calls of a few steps, and assign the samples to phases and lines."""
        live, flow, followed, pace = self._live, self._live.dataflow, 0, 1.0
        team = live.recorder.team
        # Recording a compiled job's torch calls would make it recompile.
        if not any((yield from team.gather(self._compiles[-1]))) and self._may_follow:
            if (yield from team.agree(live.steps_left >= 4 and not live.is_slow)):
                most = self._part_of_rest(2)
                plain = yield from live.steps(2, live.seconds / 20, live.seconds / 10, most)
                then, now = (statistics.median(s.step for s in series) for series in (steps, plain))
                pace = min(max(then / now, 0.5), 2.0) if now else 1.0
            followed = yield from self._follow(min(MOST_FOLLOWED_STEPS, live.steps_left))
        counts = self._compiles[-len(steps) - 1 :]
        compiled = [n for n, a, b in zip(self._numbers, counts, counts[1:]) if b > a]
        # One recompilation is warm-up.
        numbers = set(self._numbers) - set(compiled if len(compiled) == 1 else ())
        samples = [sample for sample in samples if sample.step in numbers]
        placer = Placer(
            samples,
            flow,
            self._validations,
            live.recorder.loader is not None,
            bool(live.optimizers),
        )
        operations = placer.operations(max(followed, 1), pace)
        moments = yield from self._collectives.split_waiting(placer.moments(samples))
        timeline = Timeline(moments, sorted(numbers), operations, placer.trains)
        frames, stacks = sampled_stacks(samples)
        live.timeline = timeline._replace(sources=sources(timeline), frames=frames, stacks=stacks)
        live.samples = samples

    def _follow(self, most: float) -> Routine:
        """Record every torch call for up to `most` steps, and return how many steps ran."""
        live, recorder, followed = self._live, self._live.recorder, 0
        began = recorder.clock()
        with live.attempting(FOLLOWING), live.dataflow.following():
            while followed < most and recorder.team.goes_on(
                followed < (1 if live.is_slow else 2)
                or recorder.clock() - began < live.seconds / 12
            ):
                yield
                live.dataflow.forget_nodes()
                followed += 1
        recorder.device.synchronize()
        return followed


def _pace(steps: list[Step]) -> float:
    """Return the mean time of a step, with validation and checkpoints."""
    return statistics.fmean(s.wait + s.step + s.validation + s.checkpoint for s in steps)


def _graphs_compiled() -> int:
    """Return how many graphs Dynamo has compiled so far."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return counters.get("stats", {}).get("unique_graphs", 0)
