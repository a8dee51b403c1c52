"""The command that gathers all that a diagnosis rests on: a timed stretch, then untimed passes."""

from __future__ import annotations

import functools
import math
import statistics
import sys
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ...records.passes import PassResult
from ...records.steps import Step
from ...worker.commands import ProfileOperators
from ...worker.machine import facts
from ...worker.process.failures import BadSetting
from ...worker.recorder import Routine
from ..account import Account
from ..cause import all_causes
from ..records import Examined, LineTime, Timeline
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
FEWEST_STEPS = 5  # of a script: its first, one to warm up, two to time and one to follow
TOO_SHORT = "The script ends after {} steps, and a diagnosis needs {} or more. Give it more epochs."
# Loaded with this file, before the job's own modules can hide those that they import.
_CAUSES = sorted(all_causes(), key=lambda cause: not cause.looks_first)


class Examine(NamedTuple):
    seconds: float  # of the timed stretch
    only_account: bool = False
    # What earlier starts have done, if the script has ended.
    timed: Examined | None = None
    found: dict[str, Any] = {}  # by the name of the pass
    left_out: list[str] = []
    begun: str = ""  # a pass that had a whole start to itself

    def prepare(self, job: Job) -> Examiner:
        job.watch_loaders()
        return Examiner(Lab(job, self.seconds), self.only_account)

    def run(self, job: Job) -> Routine:
        return job.prepared.run(self)


class Examiner:
    def __init__(self, lab: Lab, only_account: bool) -> None:
        self._lab, self._causes = lab, [] if only_account else _CAUSES
        self._collectives = Collectives(lab)
        self._sampler, self._workers = Sampler(lab.recorder), WorkerSampler()
        self._batches = loaders.BatchWatch(lab.recorder)
        self._origins = OriginWatch()
        self._compiles: list[int] = []
        self._numbers: list[int] = []  # of the steps that were timed, as the recorder counts
        self._validations: list[Any] = []
        self._placer: Placer | None = None
        lab.recorder.validations = self._validations
        for cause in self._causes:
            cause.watch(lab)

    def run(self, asked: Examine) -> Routine:
        lab = self._lab
        examined = yield from (self._rejoin(asked.timed) if asked.timed else self._time())
        if not self._causes:
            profiled = (yield from self._profile()) if lab.on_gpu else PassResult()
            return profiled._replace(examined=examined)
        found, left_out, has_the_start = dict(asked.found), list(asked.left_out), bool(asked.timed)
        left_out += [asked.begun] if asked.begun else []
        news: dict[str, Any] = {} if asked.timed else {"timed": examined}
        for name, (replays, run) in self._passes(examined).items():
            if name in found or name in left_out:
                continue
            yield from lab.recorder.team.gather()  # so that all intervene together
            begun = name if has_the_start else ""
            lab.job.save_progress(found=found, left_out=left_out, begun=begun, **news)
            news, count = {}, lab.recorder.count
            if replays and not hasattr(lab, "replay"):
                lab.replay = Replay(lab)
                yield from lab.replay.load(lab.account.step_seconds or lab.seconds)
                lab.replay.feed([lab.replay.usual_batch])
            found[name] = yield from run()
            has_the_start &= lab.recorder.count == count
            lab.recorder.beat()
        lab.job.save_progress(found=found, left_out=left_out, begun="", **news)
        examined = self._with_loader(self._with_findings(examined, found, left_out))
        examined = yield from self._with_epoch_end(examined)
        return found.get("operators", PassResult())._replace(examined=examined)

    def _time(self) -> Routine:
        import torch

        lab, job, recorder = self._lab, self._lab.job, self._lab.recorder
        first = yield from job.first_step()
        if lab.steps_left + 1 < FEWEST_STEPS:
            raise BadSetting(TOO_SHORT.format(job.start.span.most_steps, FEWEST_STEPS))
        self._compiles.append(_graphs_compiled())
        warming = lab.steps(WARMUP_STEPS, lab.seconds / 10, most=max(1, self._part_of_rest(8)))
        warmup = yield from self._noting(warming)
        self._batches.shapes.clear()
        team, pace = recorder.team, statistics.median(step.wait + step.step for step in warmup)
        stride = yield from team.agree(max(1, int(lab.seconds / STRIDES / max(pace, 1e-3))))
        self._collectives.forget()
        with self._sampler.sampling() as samples, team.in_strides(stride):
            steps = yield from self._noting(self._timed_stretch(), timed=True)
        gpu_tail_seconds = self._collectives.gpu_seconds() / len(steps)
        epoch_steps, distinct_shapes = recorder.epoch_steps(), len(self._batches.shapes)
        lab.go_at(_pace(steps))
        self._placer = yield from self._draw_timeline(samples, steps)
        loader = self._loader()
        return Examined(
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
            loader=None if loader is None else loaders.describe(loader, lab.overrides),
            lines=list(self._sampler.other_threads),
            origins=self._origins.found(lab.models),
        )

    def _rejoin(self, examined: Examined) -> Routine:
        """In a new start, show the causes the calls that they watch for."""
        lab = self._lab
        yield from lab.job.first_step()
        lab.timeline = examined.timeline
        lab.account = Account(lab.timeline, examined.epoch_steps)
        lab.go_at(_pace(examined.steps))
        for listener in lab.on_timed_step:
            listener()
        if examined.timeline.operations:
            yield from self._follow(most=1)
        else:
            with lab.noting_models():
                yield from lab.steps(1)
        return examined

    def _passes(self, examined: Examined) -> dict[str, tuple[bool, Callable[[], Routine]]]:
        """Return them in order, each with whether it needs batches that were loaded beforehand."""
        lab, threads, cores = self._lab, examined.threads, examined.cores
        workers = examined.loader.num_workers if examined.loader else 0
        counts = (1, cores // 2, cores - min(cores - 1, workers or 1), cores)
        fewer = sorted({count for count in counts if 1 <= count < threads})

        def looks(replays: bool) -> dict[str, Any]:
            chosen = (cause for cause in self._causes if cause.replays == replays)
            return {each.kind: (replays, functools.partial(each.look, lab)) for each in chosen}

        passes = looks(replays=False)
        if workers:
            passes["workers"] = False, lambda: self._sample_workers(examined.epoch_steps or 0)
        passes["replay"] = True, lambda: lab.replay.twice_over()
        passes["fewer threads"] = True, lambda: lab.replay.by_threads([threads, *fewer])
        passes.update(looks(replays=True))
        passes["operators"] = True, self._profile
        return passes

    def _with_findings(self, examined: Examined, found: Any, left_out: list[str]) -> Examined:
        return examined._replace(
            background=examined.background or self._lab.recorder.background,
            dataset_is_changed=examined.dataset_is_changed or self._batches.dataset_is_changed,
            replay_times=found.get("replay", []),
            thread_times=found.get("fewer threads", []),
            evidence={cause.kind: found.get(cause.kind) for cause in self._causes},
            left_out=left_out,
            lines=examined.lines + found.get("workers", []),
        )

    def _with_loader(self, examined: Examined) -> Examined:
        """Time it with no step behind it."""
        lab, loader = self._lab, self._loader()
        if loader is None:
            return examined
        lab.overrides.set_threads(min(examined.threads, examined.cores))
        in_process = loaders.time_alone(loader, 0, lab.seconds / 5)
        lab.recorder.beat()
        in_a_worker = loaders.time_alone(loader, 1, lab.seconds / 5)
        lines: list[LineTime] = examined.lines
        # A worker that is spawned, not forked, has no sampler. So its work is sampled here.
        if in_process and loader.num_workers and all(e.during != "worker" for e in lines):
            lines = lines + loaders.lines_alone(loader, self._sampler, lab.seconds / 10)
        lab.overrides.set_threads(examined.threads)
        return examined._replace(in_process=in_process, in_a_worker=in_a_worker, lines=lines)

    def _with_epoch_end(self, examined: Examined) -> Routine:
        """It takes the job where it would not yet be, so it needs the guard on connections."""
        job, placer = self._lab.job, self._placer
        # A rank that is in a collective cannot be stopped, as a long validation would need.
        may_end = job.runner.starts_with_a_step and job.recorder.team.size == 1
        is_unseen = examined.epoch_steps and not any(step.new_epoch for step in examined.steps)
        if not (may_end and job.guard.holds_everything and is_unseen and placer and placer.trains):
            return examined
        ending = yield from epoch_end.sampled(self._lab, self._sampler)
        timeline = examined.timeline._replace(epoch_end=placer.moments(ending))
        return examined._replace(timeline=timeline._replace(sources=sources(timeline)))

    def _loader(self) -> Any:
        return self._lab.job.data_loader() if self._lab.recorder.loader is not None else None

    def _part_of_rest(self, parts: int) -> float:
        """Of the steps that a short script has left."""
        left = self._lab.steps_left
        return left if math.isinf(left) else left // parts

    def _timed_stretch(self) -> Routine:
        lab, compiles = self._lab, self._compiles
        most = lab.steps_left - min(max(1, self._part_of_rest(4)), 4 * MOST_FOLLOWED_STEPS)
        steps = yield from lab.steps(TIMED_STEPS, lab.seconds, 1.5 * lab.seconds, most)
        # A compilation can fill the whole stretch, and leave no ordinary step to go by.
        while len(steps) < min(most, 4 if len(steps) < 4 or compiles[-4] == compiles[-1] else 60):
            steps += yield from lab.steps(1)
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
            if lab.steps_left >= 4:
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
        placer = Placer(samples, flow, self._validations, lab.recorder.loader is not None)
        operations = placer.operations(max(followed, 1), pace)
        moments = yield from self._collectives.told_apart(placer.moments(samples))
        lab.timeline = Timeline(moments, sorted(numbers), operations, [], placer.trains)
        lab.account = Account(lab.timeline, lab.recorder.epoch_steps())
        return placer

    def _follow(self, most: float) -> Routine:
        """Follow some steps call by call, and return their number."""
        lab, recorder, followed = self._lab, self._lab.recorder, 0
        began = recorder.clock()
        with lab.dataflow.following():
            while followed < most and recorder.team.goes_on(
                followed < 2 or recorder.clock() - began < lab.seconds / 12
            ):
                yield
                lab.dataflow.forget_nodes()
                followed += 1
        recorder.device.synchronize()
        return followed

    def _profile(self) -> Routine:
        """Take the quickest of some steps, so that a validation or a checkpoint is left out."""
        if self._lab.has_own_profiler:
            return PassResult()  # two profilers cannot run at once
        found = []
        for number in range(PROFILED_STEPS):
            if number and self._lab.steps_left < 2:
                break
            # A step ends within the optimizer's own annotation. One that opens under one profiler
            # and closes under the next corrupts memory, so a step goes between them.
            yield
            found.append((yield from ProfileOperators(1).run(self._lab.job)))
        return min(found, key=lambda result: sum(each.host_seconds for each in result.operators))


def _pace(steps: list[Step]) -> float:
    return statistics.fmean(s.wait + s.step + s.validation + s.checkpoint for s in steps)


def _graphs_compiled() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return counters.get("stats", {}).get("unique_graphs", 0)
