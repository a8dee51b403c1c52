"""The command that gathers all that a diagnosis rests on: a timed stretch, then untimed passes."""

from __future__ import annotations

import statistics
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from ...records.passes import PassResult
from ...records.steps import Step
from ...worker import sandbox
from ...worker.commands import ProfileOperators
from ...worker.machine import facts
from ...worker.recorder import Routine
from ..account import Account
from ..cause import all_causes
from ..records import Examined, Timeline
from . import epoch_end, loaders
from .lab import Lab
from .origins import OriginWatch
from .replay import Replay
from .sampler import Sample, Sampler
from .timeline import Placer, sources
from .waiting import Collectives
from .workers import WorkerSampler

if TYPE_CHECKING:
    from ...worker.process.job import Job

WARMUP_STEPS, TIMED_STEPS, PROFILED_STEPS = 3, 30, 2
MOST_FOLLOWED_STEPS = 12
STRIDES = 10  # in the timed stretch, after each of which ranks agree whether to go on


class Examine(NamedTuple):
    seconds: float  # of the timed stretch
    only_account: bool = False

    def prepare(self, job: Job) -> Examiner:
        job.watch_loaders()
        return Examiner(Lab(job, self.seconds), self.only_account)

    def run(self, job: Job) -> Routine:
        return job.prepared.run()


class Examiner:
    def __init__(self, lab: Lab, only_account: bool) -> None:
        self._lab, self._causes = lab, [] if only_account else all_causes()
        self._collectives = Collectives(lab)
        self._sampler, self._workers = Sampler(lab.recorder), WorkerSampler()
        self._batches = loaders.BatchWatch(lab.recorder)
        self._origins = OriginWatch()
        self._compiles: list[int] = []
        self._numbers: list[int] = []  # of the steps that were timed, as the recorder counts
        self._validations: list[Any] = []
        self._evidence: dict[str, Any] = {}
        lab.recorder.validations = self._validations
        for cause in self._causes:
            cause.watch(lab)

    def run(self) -> Routine:
        import torch

        lab, job, recorder = self._lab, self._lab.job, self._lab.recorder
        first = yield from job.first_step()
        self._compiles.append(_graphs_compiled())
        warmup = yield from self._noting(lab.steps(WARMUP_STEPS, lab.seconds / 10))
        self._batches.shapes.clear()
        team, pace = recorder.team, statistics.median(step.wait + step.step for step in warmup)
        stride = yield from team.agree(max(1, int(lab.seconds / STRIDES / max(pace, 1e-3))))
        self._collectives.forget()
        with self._sampler.sampling() as samples, team.in_strides(stride):
            steps = yield from self._noting(self._timed_stretch(), timed=True)
        gpu_tail_seconds = self._collectives.gpu_seconds() / len(steps)
        epoch_steps, distinct_shapes = recorder.epoch_steps(), len(self._batches.shapes)
        placer = yield from self._draw_timeline(samples, steps)
        examined = Examined(
            first=first,
            warmup=warmup,
            steps=steps,
            compiles=self._compiles,
            distinct_shapes=distinct_shapes,
            epoch_steps=epoch_steps,
            batches_a_step=recorder.batches_a_step,
            background=recorder.background,
            dataset_is_changed=self._batches.dataset_is_changed,
            threads=torch.get_num_threads(),
            threads_set_at=lab.overrides.threads_set_at,
            cores=max(1, int(facts.usable_cores() / team.size)),
            on_gpu=lab.on_gpu,
            timeline=lab.timeline._replace(sources=sources(lab.timeline)),
            marked_by=job.runner.marked_by,
            rank=team.rank,
            gpu_tail_seconds=gpu_tail_seconds,
        )
        if self._causes:
            return (yield from self._intervene(examined, placer))
        profiled = (yield from self._profile()) if lab.on_gpu else PassResult()
        return profiled._replace(examined=examined)

    def _intervene(self, examined: Examined, placer: Placer) -> Routine:
        lab, job, recorder = self._lab, self._lab.job, self._lab.recorder
        threads, cores, epoch_steps = examined.threads, examined.cores, examined.epoch_steps
        yield from self._look(replays=False)
        loader = job.data_loader() if recorder.loader is not None else None
        lines = list(self._sampler.other_threads)
        if loader is not None and loader.num_workers:
            lines += yield from self._sample_workers(epoch_steps or 0)

        yield from recorder.team.gather()
        spare = cores - min(cores - 1, getattr(loader, "num_workers", 0) or 1)
        fewer = sorted({count for count in (1, cores // 2, spare, cores) if 1 <= count < threads})
        lab.replay = Replay(lab)
        yield from lab.replay.load(lab.account.step_seconds or lab.seconds)
        replay_times = yield from lab.replay.twice_over()
        thread_times = yield from lab.replay.by_threads([threads, *fewer])
        yield from self._look(replays=True)
        profiled = yield from self._profile()

        in_process = in_a_worker = None
        if loader is not None:
            lab.overrides.set_threads(min(threads, cores))
            in_process = loaders.time_alone(loader, 0, lab.seconds / 5)
            recorder.beat()
            in_a_worker = loaders.time_alone(loader, 1, lab.seconds / 5)
            # A worker that is spawned, not forked, has no sampler. So its work is sampled here.
            if in_process and loader.num_workers and all(e.during != "worker" for e in lines):
                lines += loaders.lines_alone(loader, self._sampler, lab.seconds / 10)
            lab.overrides.set_threads(threads)

        guard, timeline = job.runner.guard, lab.timeline
        examined = examined._replace(
            background=recorder.background,
            dataset_is_changed=self._batches.dataset_is_changed,
            loader=None if loader is None else loaders.describe(loader, lab.overrides),
            in_process=in_process,
            in_a_worker=in_a_worker,
            lines=lines,
            replay_times=replay_times,
            thread_times=thread_times,
            evidence=self._evidence,
            read_only=guard and guard.level != sandbox.PYTHON,
            origins=self._origins.found(lab.models),
        )
        # A rank that is in a collective cannot be stopped, as a long validation would need.
        may_end_early = guard and epoch_steps and placer.trains and recorder.team.size == 1
        if may_end_early and not any(step.new_epoch for step in examined.steps):
            ending = yield from epoch_end.sampled(lab, self._sampler)
            timeline = timeline._replace(epoch_end=placer.moments(ending))
        timeline = timeline._replace(sources=sources(timeline))
        return profiled._replace(examined=examined._replace(timeline=timeline))

    def _timed_stretch(self) -> Routine:
        lab, compiles = self._lab, self._compiles
        steps = yield from lab.steps(TIMED_STEPS, lab.seconds, limit=1.5 * lab.seconds)
        # A compilation can fill the whole stretch, and leave no ordinary step to go by.
        while len(steps) < 4 or (len(steps) < 60 and compiles[-4] != compiles[-1]):
            steps += yield from lab.steps(max(1, 4 - len(steps)))
        return steps

    def _sample_workers(self, epoch_steps: int) -> Routine:
        """Apart from the timed stretch, which it would disturb. A short epoch is covered whole."""
        lab = self._lab
        is_short = epoch_steps * lab.account.step_seconds < lab.seconds / 2
        with self._workers.sampling() as lines:
            yield from lab.steps(2 + epoch_steps * is_short, lab.seconds / 5)
        return lines

    def _noting(self, routine: Routine, timed: bool = False) -> Routine:
        """Run the routine, and after each of its steps count compiled graphs and tell listeners."""
        next(routine)
        while True:
            step = yield
            self._compiles.append(_graphs_compiled())
            if timed:
                self._numbers.append(self._lab.recorder.count - 1)
                for listener in self._lab.on_timed_step:
                    listener()
                self._lab.recorder.began = self._lab.recorder.clock()  # that was our time
            try:
                routine.send(step)
            except StopIteration as stop:
                return stop.value

    def _draw_timeline(self, samples: list[Sample], steps: list[Step]) -> Routine:
        lab, flow, followed, pace = self._lab, self._lab.dataflow, 0, 1.0
        team = lab.recorder.team
        # Following its calls would have it compiled again.
        if not any((yield from team.gather(self._compiles[-1]))):
            plain = yield from lab.steps(2, lab.seconds / 20, limit=lab.seconds / 10)
            then, now = (statistics.median(step.step for step in each) for each in (steps, plain))
            pace = min(max(then / now, 0.5), 2.0) if now else 1.0
            began = lab.recorder.clock()
            with flow.following():
                while followed < MOST_FOLLOWED_STEPS and team.goes_on(
                    followed < 2 or lab.recorder.clock() - began < lab.seconds / 12
                ):
                    yield
                    flow.forget_nodes()
                    followed += 1
            lab.recorder.device.synchronize()
        counts = self._compiles[-len(steps) - 1 :]
        compiled = [n for n, a, b in zip(self._numbers, counts, counts[1:]) if b > a]
        # One recompilation is warm-up.
        numbers = set(self._numbers) - set(compiled if len(compiled) == 1 else ())
        samples = [sample for sample in samples if sample.step in numbers]
        placer = Placer(samples, flow, self._validations, lab.recorder.loader is not None)
        operations = placer.operations(max(followed, 1), pace)
        moments = yield from self._collectives.told_apart(placer.moments(samples))
        lab.timeline = Timeline(moments, sorted(numbers), operations, [], placer.trains)
        lab.account = Account(lab.timeline, lab.recorder.epoch_steps())
        return placer

    def _profile(self) -> Routine:
        """Take the quickest of some steps, so that a validation or a checkpoint is left out."""
        if self._lab.has_own_profiler:
            return PassResult()  # two profilers cannot run at once
        found = []
        for _ in range(PROFILED_STEPS):
            # A step ends within the optimizer's own annotation. One that opens under one profiler
            # and closes under the next corrupts memory, so a step goes between them.
            yield
            found.append((yield from ProfileOperators(1).run(self._lab.job)))
        return min(found, key=lambda result: sum(each.host_seconds for each in result.operators))

    def _look(self, replays: bool) -> Routine:
        for cause in self._causes:
            if cause.replays == replays:
                yield from self._lab.recorder.team.gather()  # so that all intervene together
                self._evidence[cause.kind] = yield from cause.look(self._lab)
                self._lab.recorder.beat()
        yield from self._lab.recorder.team.gather()


def _graphs_compiled() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return counters.get("stats", {}).get("unique_graphs", 0)
