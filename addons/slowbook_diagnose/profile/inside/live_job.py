"""The interface for measuring and temporarily changing the running job."""

import contextlib
import math
import statistics
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from slowbook.records.messages import InterventionBegun
from slowbook.records.steps import Amount
from slowbook.worker import models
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
K = TypeVar("K")


def weights_of(optimizer: Any) -> list[Any]:
    """Return the weights that an optimizer trains."""
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def size_of(optimizer: Any) -> int:
    """Return the number of elements that an optimizer trains."""
    return sum(weight.numel() for weight in weights_of(optimizer))


class LiveJob:
    """The running job, with the means to run, time and sample its steps."""

    timeline: Timeline  # these three are set once the job has been timed
    step_seconds: float
    origins: Origins

    def __init__(self, job: Job, seconds: float) -> None:
        self.job, self.recorder, self.overrides = job, job.recorder, job.overrides
        self.seconds = seconds  # how long the steps are timed for. A probe takes a part of that
        self.dataflow = Dataflow(job.recorder)
        self.models = self.dataflow.models
        self.sampler = Sampler(job.recorder)
        self.evidence: dict[str, Any] = {}  # so far, by the name of the probe
        self.has_own_profiler = False
        self.samples: list[Sample] = []  # of the timed steps
        self.kept_samples: list[Any] = []  # cached dataset samples, kept from one round to the next
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # that have stepped
        updates.connect(job.events).after_update.append(self.optimizers.add)

    @property
    def on_gpu(self) -> bool:
        """Whether the job runs on a GPU."""
        return self.recorder.device.type == "cuda"

    @property
    def spare_bytes(self) -> int:
        """The most memory that slowbook's extra measurements may use on the job's device."""
        if not self.on_gpu:
            return MOST_HOST_BYTES
        peak = self.recorder.device.usage(0).gpu_peak_bytes or 0
        return max(LEAST_GPU_BYTES, int(GPU_SHARE * peak))

    @property
    def cores(self) -> int:
        """This rank's share of the usable cores."""
        return max(1, int(facts.usable_cores() / self.recorder.team.size))

    @property
    def loader(self) -> Any:
        """The DataLoader behind the training batches, if there is one."""
        return None if self.recorder.loader is None else self.job.data_loader()

    @property
    def steps_left(self) -> float:
        """How many steps are left before the script is known to end."""
        return (self.job.start.span.most_steps or math.inf) - self.recorder.count

    @property
    def is_slow(self) -> bool:
        """Whether steps are so slow that five of them exceed the time allowed for timing."""
        return self.step_seconds > self.seconds / 5

    def set_pace(self, step_seconds: float) -> None:
        """Record the job's own step time, before anything is done that could make it faster."""
        start, self.step_seconds = self.job.start, step_seconds
        if start.span.most_steps:
            self.seconds = min(self.seconds, start.span.most_steps * step_seconds)
        if start.span.most_steps or start.allow_network:
            self.recorder.own_pace = step_seconds
        # A job with network access must not reach its epoch's end, and its upload, any sooner.
        self.recorder.keeps_pace = start.allow_network

    @contextlib.contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """Tell slowbook which measurement or change runs in this block, to blame it on failure.

        slowbook then relaunches the job without that measurement or change. The job's own errors
        never pass through here, as the job runs while this generator waits.
        """
        self.job.channel.send(InterventionBegun(name))
        try:
            yield
        except Exception as error:
            raise Misuse(own_failure(error)) from error
        self.job.channel.send(InterventionBegun(""))

    def steps(
        self, count: int, seconds: float = 0.0, limit: float = math.inf, most: float = math.inf
    ) -> Routine:
        """Run the job for at least `count` steps and `seconds`, and return the steps' times.

        Stop early after `limit` seconds or `most` steps.
        """
        return (yield from self._window(Amount(count, seconds, limit, False, most)))

    def interleave(
        self,
        variants: Iterable[K],
        measure: Callable[[K], Routine],
        seconds: float = 0.0,
        least_rounds: int = 1,
        most_rounds: int = ROUNDS,
    ) -> Routine:
        """Measure each variant in turn, round after round. Return each one's list of results.

        Every comparison within a process runs in this loop. Once it has `least_rounds`, it begins
        no round after `seconds`. Nor does it begin one that a short script would not finish.
        """
        results: dict[K, list[Any]] = {variant: [] for variant in variants}
        began, first = self.recorder.clock(), self.recorder.count
        for number in range(most_rounds):
            if number and self.steps_left < (self.recorder.count - first) / number:
                break
            if number >= least_rounds and self.recorder.clock() - began >= seconds:
                break
            for variant, variant_results in results.items():
                variant_results.append((yield from measure(variant)))
        return results

    def block(self, variant: Variant, lead_in: Amount, timed: Amount) -> Routine:
        """Run untimed and then timed steps inside `variant()`, and return the timed steps."""
        with variant():
            yield from self._window(lead_in)
            return (yield from self._window(timed))

    def step_times(self, variants: Mapping[K, Variant], with_wait: bool = False) -> Routine:
        """Time a step inside each variant's context manager, in a few interleaved rounds.

        Return each variant's list of mean step times, one for each round.
        """
        lead_in = Amount(1, self.seconds / 125)
        timed = Amount(4 if self.on_gpu else 1, self.seconds / 200)

        def measure(name: K) -> Routine:
            """Return the mean step time under one variant."""
            steps = yield from self.block(variants[name], lead_in, timed)
            return statistics.fmean(s.wait + s.step if with_wait else s.step for s in steps)

        return self.interleave(variants, measure, 0.4 * self.seconds, 1 if self.is_slow else 2)

    def _window(self, amount: Amount) -> Routine:
        """Run an `amount` of steps, and return their times.

        The last step's time includes the wait for the device to finish.
        """
        steps, window = yield from self.recorder.window(amount)
        # The last step waits for all the work that the device still has.
        draining = max(0.0, window.seconds - sum(step.wait + step.step for step in steps))
        return [*steps[:-1], steps[-1]._replace(step=steps[-1].step + draining)]

    def noting_models(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that adds each model that is called to `models`."""

        def noting(model: Any, call: Callable[[], Any]) -> Any:
            """Note a model, and call it."""
            self.models.add(model)
            return call()

        return models.calls_through(noting)
