"""The running job, as a probe or a switch gets it."""

import contextlib
import math
import statistics
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from slowbook.records.location import Location
from slowbook.records.messages import Attempting
from slowbook.records.steps import Amount, Step
from slowbook.worker import models, patching, stacks
from slowbook.worker.machine import facts
from slowbook.worker.process.failures import Misuse
from slowbook.worker.process.job import Job
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.dataflow import Dataflow
from slowbook_diagnose.profile.inside.recording import Origins, own_failure
from slowbook_diagnose.profile.inside.sampler import Sample, Sampler
from slowbook_diagnose.profile.inside.timeline import Timeline
from slowbook_diagnose.scripts.inside import updates

ROUNDS = 5
GPU_SHARE, LEAST_GPU_BYTES, MOST_HOST_BYTES = 0.05, 8 << 20, 512 << 20
Variant = Callable[[], contextlib.AbstractContextManager[object]]


def weights_of(optimizer: Any) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def size_of(optimizer: Any) -> int:
    return sum(weight.numel() for weight in weights_of(optimizer))


class Lab:
    timeline: Timeline  # these three are there once the job has been timed
    step_seconds: float
    origins: Origins

    def __init__(self, job: Job, seconds: float) -> None:
        self.job, self.recorder, self.overrides = job, job.recorder, job.overrides
        self.seconds = seconds  # the length of the timed stretch; a probe takes a part of that
        self.dataflow = Dataflow(job.recorder)
        self.models = self.dataflow.models
        self.sampler = Sampler(job.recorder)
        self.evidence: dict[str, Any] = {}  # so far, by the name of the probe
        self.has_own_profiler = False
        self.samples: list[Sample] = []  # of the timed stretch
        self.kept_samples: list[Any] = []  # they outlast a switch's turn
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # that have stepped
        updates.connect(job.events).after_update.append(self.optimizers.add)

    @property
    def on_gpu(self) -> bool:
        return self.recorder.device.type == "cuda"

    @property
    def spare_bytes(self) -> int:
        """The most that a probe may hold on the job's device."""
        if not self.on_gpu:
            return MOST_HOST_BYTES
        peak = self.recorder.device.usage(0).gpu_peak_bytes or 0
        return max(LEAST_GPU_BYTES, int(GPU_SHARE * peak))

    @property
    def cores(self) -> int:
        """This rank's part of them."""
        return max(1, int(facts.usable_cores() / self.recorder.team.size))

    @property
    def loader(self) -> Any:
        """The DataLoader behind the training batches, if there is one."""
        return None if self.recorder.loader is None else self.job.data_loader()

    @property
    def steps_left(self) -> float:
        """Before the script is known to end."""
        return (self.job.start.span.most_steps or math.inf) - self.recorder.count

    @property
    def is_slow(self) -> bool:
        """Whether even a few steps take longer than a pass is meant to."""
        return self.step_seconds > self.seconds / 5

    def go_at(self, step_seconds: float) -> None:
        """Give it the job's own pace, before anything is done that could make the job faster."""
        start, self.step_seconds = self.job.start, step_seconds
        if start.span.most_steps:
            self.seconds = min(self.seconds, start.span.most_steps * step_seconds)
        if start.span.most_steps or start.allow_network:
            self.recorder.own_pace = step_seconds
        # A job that may send must not come to the end of its epoch, and its upload, any sooner.
        self.recorder.keeps_pace = start.allow_network

    @contextlib.contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """If the process fails meanwhile, slowbook goes on in a new one, without what is named.

        The job's own errors never pass through here, as it runs while this generator waits.
        """
        self.job.channel.send(Attempting(name))
        try:
            yield
        except Exception as error:
            raise Misuse(own_failure(error)) from error
        self.job.channel.send(Attempting(""))

    def made_at(self, constructors: str | Sequence[str]) -> Callable[[Any], Location | None]:
        """Call it in `watch`. It returns a way to ask which line made an object."""
        lines: dict[int, Location | None] = {}

        def constructing(construct: Any, made: Any, *arguments: Any, **options: Any) -> None:
            construct(made, *arguments, **options)
            users = (
                each for each in stacks.frames(sys._getframe()) if stacks.is_users(each.f_code)
            )
            # Not the line of a subclass that calls super().__init__.
            frame = next((each for each in users if each.f_locals.get("self") is not made), None)
            lines[id(made)] = frame and stacks.location(frame.f_code, frame.f_lineno)

        patching.wrap(constructors, constructing)
        return lambda made: lines.get(id(made))

    def steps(
        self, count: int, seconds: float = 0.0, limit: float = math.inf, most: float = math.inf
    ) -> Routine:
        """Run at least this many steps and seconds, and return them."""
        return (yield from self._window(Amount(count, seconds, limit, False, most)))

    def block(self, variant: Variant, lead_in: Amount, timed: Amount) -> Routine:
        """Return the steps of one turn within that context manager, after an untimed lead-in."""
        with variant():
            yield from self._window(lead_in)
            return (yield from self._window(timed))

    def _window(self, amount: Amount) -> Routine:
        steps, window = yield from self.recorder.window(amount)
        # The last step waits for all the work that the device still has.
        draining = max(0.0, window.seconds - sum(step.wait + step.step for step in steps))
        return [*steps[:-1], steps[-1]._replace(step=steps[-1].step + draining)]

    def noting_models(self) -> contextlib.AbstractContextManager[None]:
        """Fill in `models`, where no step has been followed call by call."""

        def noting(model: Any, call: Callable[[], Any]) -> Any:
            self.models.add(model)
            return call()

        return models.calls_through(noting)

    def seconds_of(self, function: Callable[[], object]) -> float:
        """Time one call, with the device idle before and after it."""
        self.recorder.device.synchronize()
        began = self.recorder.clock()
        function()
        self.recorder.device.synchronize()
        return self.recorder.clock() - began

    def time_calls(self, functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """Call them in turns, between two steps, and return the median seconds of each.

        The shortest would hide page faults, which the job pays too.
        """
        times: dict[str, list[float]] = {name: [] for name in functions}
        opened = self.recorder.clock()
        for number in range(ROUNDS):
            if number > 2 and self.recorder.clock() - opened > self.seconds / 10:
                break
            for name, function in functions.items():
                times[name].append(self.seconds_of(function))
        return {name: max(statistics.median(each), 1e-9) for name, each in times.items()}

    def alternate(
        self,
        variants: Mapping[str, Variant],
        cost: Callable[[Step], float] = lambda step: step.step,
        of_rounds: Callable[[list[float]], float] = statistics.median_high,
    ) -> Routine:
        """Run a few steps within each context manager, in turns. Return a step's time in each."""
        times: dict[str, list[float]] = {name: [] for name in variants}
        began, first = self.recorder.clock(), self.recorder.count
        lead_in = Amount(1, self.seconds / 125)
        timed = Amount(4 if self.on_gpu else 1, self.seconds / 200)
        for number in range(ROUNDS):
            if number and self.steps_left < (self.recorder.count - first) / number:
                break
            if number > (not self.is_slow) and self.recorder.clock() - began > self.seconds * 0.4:
                break
            for name, variant in variants.items():
                steps = yield from self.block(variant, lead_in, timed)
                times[name].append(statistics.fmean(map(cost, steps)))
        return {name: of_rounds(each) for name, each in times.items()}
