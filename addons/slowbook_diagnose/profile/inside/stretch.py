"""Time the job as it is, while its stack is sampled, and then follow a few steps call by call."""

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
from slowbook_diagnose.profile.inside.lab import Lab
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
    "A step takes {:.3g} s, and the account of the time needs {} of them. Give --budget {:.0f} "
    "for that, or about {:.0f} to try fixes too."
)
FOLLOWING = "following calls"


class Stretch:
    """Warms the job up, times and samples its steps, and follows a few call by call."""

    def __init__(self, lab: Lab, may_follow: bool, on_timed_step: Callable[[], None]) -> None:
        self._lab, self._may_follow, self._on_timed_step = lab, may_follow, on_timed_step
        self._collectives, self._origins = Collectives(lab), OriginWatch()
        self.batches = loaders.BatchWatch(lab.recorder)
        self._compiles: list[int] = []
        self._numbers: list[int] = []  # of the steps that were timed, as the recorder counts
        self._validations: list[Any] = []
        lab.recorder.validations = self._validations

    def record(self, budget: float) -> Routine:
        """Profile the job's steps, and return a recording that has no probe's evidence yet."""
        import torch

        lab, job, recorder = self._lab, self._lab.job, self._lab.recorder
        first = yield from job.first_step()
        if lab.steps_left + 1 < FEWEST_STEPS:
            raise BadSetting(TOO_SHORT.format(job.start.span.most_steps, FEWEST_STEPS))
        self._compiles.append(_graphs_compiled())
        most = max(1, self._part_of_rest(8))
        warming = lab.steps(WARMUP_STEPS, lab.seconds / 10, lab.seconds / 2, most)
        warmup = yield from self._noting(warming)
        self.batches.shapes.clear()
        team, pace = recorder.team, statistics.median(step.wait + step.step for step in warmup)
        if pace * FEWEST_SLOW_STEPS > budget and not self._compiles[-1]:
            needed = math.ceil(pace * FEWEST_SLOW_STEPS)
            raise BadSetting(TOO_SLOW.format(pace, FEWEST_SLOW_STEPS, needed, 20 * needed))
        lab.step_seconds = pace
        stride = yield from team.agree(max(1, int(lab.seconds / STRIDES / max(pace, 1e-3))))
        self._collectives.forget()
        with lab.sampler.sampling() as samples, team.in_strides(stride):
            steps = yield from self._noting(self._timed_stretch(), timed=True)
        epoch_steps, distinct_shapes = recorder.epoch_steps(), len(self.batches.shapes)
        lab.go_at(_pace(steps))
        yield from self._draw_timeline(samples, steps)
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
            threads_set_at=lab.overrides.threads_set_at,
            threads_constant=lab.overrides.threads_constant,
            held_out=self.batches.held_out(lab.overrides),
            cores=lab.cores,
            on_gpu=lab.on_gpu,
            capability=recorder.device.describe().capability or [],
            timeline=lab.timeline,
            marked_by=job.runner.marked_by or "",
            rank=team.rank,
            loader=None if lab.loader is None else loaders.describe(lab.loader, lab.overrides),
            other_threads=list(lab.sampler.other_threads),
            origins=self._origins.found(lab.models),
        )

    def rejoin(self, earlier: Recording) -> Routine:
        """Bring a new launch to where the probes can go on, using the earlier recording."""
        lab = self._lab
        yield from lab.job.first_step()
        lab.timeline = earlier.timeline
        lab.go_at(_pace(earlier.steps))
        self._on_timed_step()
        if earlier.timeline.operations and self._may_follow:
            yield from self._follow(most=1)
        else:
            with lab.noting_models():
                yield from lab.steps(1)
        return earlier

    def _part_of_rest(self, parts: int) -> float:
        """Return one in `parts` of the steps that a short script has left."""
        left = self._lab.steps_left
        return left if math.isinf(left) else left // parts

    def _timed_stretch(self) -> Routine:
        """Run the steps that are timed and sampled, and return them."""
        lab, compiles = self._lab, self._compiles
        most = lab.steps_left - min(max(1, self._part_of_rest(4)), 4 * MOST_FOLLOWED_STEPS)
        steps = yield from lab.steps(TIMED_STEPS, lab.seconds, 1.5 * lab.seconds, most)
        # A compilation can fill all the time, and leave no ordinary step to go by.
        fewest = 2 if lab.is_slow and not compiles[-1] else 4
        while len(steps) < min(most, 60 if compiles[-4:][0] < compiles[-1] else fewest):
            steps += yield from lab.steps(1)
        return steps

    def _noting(self, routine: Routine, timed: bool = False) -> Routine:
        """Run the routine, and after each step count compiled graphs and tell the probes."""
        next(routine)
        while True:
            step = yield
            self._compiles.append(_graphs_compiled())
            if timed:
                self._numbers.append(self._lab.recorder.count - 1)
                self._on_timed_step()
                self._lab.recorder.began = self._lab.recorder.clock()  # that was our time
            try:
                routine.send(step)
            except StopIteration as stop:
                return stop.value

    def _draw_timeline(self, samples: list[Sample], steps: list[Step]) -> Routine:
        """Follow a few steps call by call, and assign the samples to phases and lines."""
        lab, flow, followed, pace = self._lab, self._lab.dataflow, 0, 1.0
        team = lab.recorder.team
        # Following its calls would have it compiled again.
        if not any((yield from team.gather(self._compiles[-1]))) and self._may_follow:
            if (yield from team.agree(lab.steps_left >= 4 and not lab.is_slow)):
                most = self._part_of_rest(2)
                plain = yield from lab.steps(2, lab.seconds / 20, lab.seconds / 10, most)
                then, now = (statistics.median(s.step for s in each) for each in (steps, plain))
                pace = min(max(then / now, 0.5), 2.0) if now else 1.0
            followed = yield from self._follow(min(MOST_FOLLOWED_STEPS, lab.steps_left))
        counts = self._compiles[-len(steps) - 1 :]
        compiled = [n for n, a, b in zip(self._numbers, counts, counts[1:]) if b > a]
        # One recompilation is warm-up.
        numbers = set(self._numbers) - set(compiled if len(compiled) == 1 else ())
        samples = [sample for sample in samples if sample.step in numbers]
        placer = Placer(
            samples, flow, self._validations, lab.recorder.loader is not None, bool(lab.optimizers)
        )
        operations = placer.operations(max(followed, 1), pace)
        moments = yield from self._collectives.told_apart(placer.moments(samples))
        timeline = Timeline(moments, sorted(numbers), operations, placer.trains)
        frames, stacks = sampled_stacks(samples)
        lab.timeline = timeline._replace(sources=sources(timeline), frames=frames, stacks=stacks)
        lab.samples = samples

    def _follow(self, most: float) -> Routine:
        """Follow some steps call by call, and return their number."""
        lab, recorder, followed = self._lab, self._lab.recorder, 0
        began = recorder.clock()
        with lab.attempting(FOLLOWING), lab.dataflow.following():
            while followed < most and recorder.team.goes_on(
                followed < 2 - lab.is_slow or recorder.clock() - began < lab.seconds / 12
            ):
                yield
                lab.dataflow.forget_nodes()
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
