"""The running job, as a cause's `watch` and `look` get it."""

from __future__ import annotations

import math
import statistics
import weakref
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Mapping

from ...records.location import Location
from ...records.steps import Amount, Step
from ...worker import models, patching, stacks
from ...worker.recorder import Routine
from ..account import Account
from ..records import Timeline
from .dataflow import Dataflow

if TYPE_CHECKING:
    from ...worker.process.job import Job
    from .replay import Replay

ROUNDS = 5
Variant = Callable[[], ContextManager[object]]


def weights_of(optimizer: Any) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


class Lab:
    timeline: Timeline  # these two are there for `look`
    account: Account
    replay: Replay  # there once the batches for it are loaded

    def __init__(self, job: Job, seconds: float) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self.job, self.recorder, self.overrides = job, job.recorder, job.overrides
        self.seconds = seconds  # the length of the timed stretch; a pass takes a part of that
        self.dataflow = Dataflow(job.recorder)
        self.models = self.dataflow.models
        self.on_timed_step: list[Callable[[], None]] = []
        self.has_own_profiler = False
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # that have stepped
        register_optimizer_step_post_hook(lambda optimizer, *_: self.optimizers.add(optimizer))

    @property
    def on_gpu(self) -> bool:
        return self.recorder.device.type == "cuda"

    @property
    def steps_left(self) -> float:
        """Before the script is known to end."""
        return (self.job.start.span.most_steps or math.inf) - self.recorder.count

    def go_at(self, step_seconds: float) -> None:
        """Give it the job's own pace, before anything is done that could make the job faster."""
        start = self.job.start
        if start.span.most_steps:
            self.seconds = min(self.seconds, start.span.most_steps * step_seconds)
        if start.span.most_steps or start.allow_network:
            self.recorder.own_pace = step_seconds
        # A job that may send must not come to the end of its epoch, and its upload, any sooner.
        self.recorder.keeps_pace = start.allow_network

    def made_at(self, constructor: str) -> Callable[[Any], Location | None]:
        """Call it in `watch`. It returns a way to ask which line made an object of that class."""
        lines: dict[int, Location | None] = {}

        def constructing(construct: Any, made: Any, *arguments: Any, **options: Any) -> None:
            construct(made, *arguments, **options)
            lines[id(made)] = stacks.caller()

        patching.wrap(f"{constructor}.__init__", constructing)
        return lambda made: lines.get(id(made))

    def steps(
        self, count: int, seconds: float = 0.0, limit: float = math.inf, most: float = math.inf
    ) -> Routine:
        """Run at least this many steps and seconds, and return them."""
        steps, window = yield from self.recorder.window(Amount(count, seconds, limit, False, most))
        # The last step waits for all the work that the device still has.
        draining = max(0.0, window.seconds - sum(step.wait + step.step for step in steps))
        return [*steps[:-1], steps[-1]._replace(step=steps[-1].step + draining)]

    def noting_models(self) -> ContextManager[None]:
        """Fill in `models`, where no step has been followed call by call."""

        def noting(model: Any, call: Callable[[], Any]) -> Any:
            self.models.add(model)
            return call()

        return models.calls_through(noting)

    def least_seconds(self, function: Callable[[], object]) -> float:
        """Call it a few times, between two steps, and return the shortest."""
        times: list[float] = []
        while len(times) < 2 or (len(times) < 7 and sum(times) < self.seconds / 50):
            self.recorder.device.synchronize()
            began = self.recorder.clock()
            function()
            self.recorder.device.synchronize()
            times.append(self.recorder.clock() - began)
        return max(min(times), 1e-9)

    def alternate(
        self,
        variants: Mapping[str, Variant],
        cost: Callable[[Step], float] = lambda step: step.step,
        of_rounds: Callable[[list[float]], float] = statistics.median_high,
    ) -> Routine:
        """Run a few steps within each context manager, in turns. Return a step's time in each."""
        times: dict[str, list[float]] = {name: [] for name in variants}
        began, first = self.recorder.clock(), self.recorder.count
        for number in range(ROUNDS):
            if number and self.steps_left < (self.recorder.count - first) / number:
                break
            if number > 1 and self.recorder.clock() - began > self.seconds * 0.4:
                break
            for name, variant in variants.items():
                with variant():
                    yield from self.steps(1, self.seconds / 125)
                    steps = yield from self.steps(4 if self.on_gpu else 1, self.seconds / 200)
                times[name].append(statistics.fmean(map(cost, steps)))
        return {name: of_rounds(each) for name, each in times.items()}
