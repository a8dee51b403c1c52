"""What a running job can be asked to do. Each `run` is a generator that returns the reply.

A command that has `prepare` is given the job as soon as that has imported torch. One that has
`within` can be fitted to a script that ends after so many steps.
"""

import os
from typing import Any, Callable, Dict, NamedTuple, Optional

from slowbook.records.messages import Windows
from slowbook.records.passes import PassResult
from slowbook.records.steps import Amount
from slowbook.worker import models
from slowbook.worker.passes import calls, checksums, operators, samples
from slowbook.worker.process import scratch
from slowbook.worker.process.job import Job
from slowbook.worker.recorder import Routine
from slowbook_diagnose.traces.inside.traced import STEP_MARK


class Run(NamedTuple):
    warmup: Optional[Amount]
    timed: Optional[Amount]

    def run(self, job: Job) -> Routine:
        # Back to back: a pause between the two would let a loader stock up for free.
        warmup = timed = None
        if self.warmup:
            _, warmup = yield from _window(job, self.warmup._replace(watch=True))
        if self.timed:
            _, timed = yield from _window(job, self.timed)
        return Windows(warmup, timed)


def _window(job: Job, amount: Amount) -> Routine:
    with job.recorder.team.in_strides(1 if amount.seconds else amount.steps):
        return (yield from job.recorder.window(amount))


class ProfileOperators(NamedTuple):
    steps: int
    with_trace: bool = True

    def within(self, most_steps: int) -> "ProfileOperators":
        return self._replace(steps=min(self.steps, most_steps - 1))

    def run(self, job: Job) -> Routine:
        with operators.profiler(job.recorder.device) as profiler:
            yield from job.recorder.window(Amount(self.steps))
        found = operators.summary(profiler, self.steps)
        is_wanted = self.with_trace and job.recorder.device.type == "cuda"
        return found._replace(trace=operators.exported(profiler)) if is_wanted else found


class RecordTrace(NamedTuple):
    steps: int

    def within(self, most_steps: int) -> "RecordTrace":
        return RecordTrace(max(1, min(self.steps, most_steps - 3)))

    def run(self, job: Job) -> Routine:
        import torch

        with operators.profiler(job.recorder.device, with_stack=True) as profiler:
            # The first is not counted: in it the profiler starts, and the GPU's queue fills.
            for _ in range(self.steps + 1):
                yield
                # A step ends within the optimizer's own annotation, so it gets a mark, not a span.
                with torch.profiler.record_function(STEP_MARK):
                    pass
            job.recorder.device.synchronize()
        path = operators.exported(profiler)
        yield  # an annotation that opens under one profiler must not close under the next
        return path


class RecordCalls(NamedTuple):
    steps: int

    def within(self, most_steps: int) -> "RecordCalls":
        return RecordCalls(min(self.steps, most_steps - 1))

    def run(self, job: Job) -> Routine:
        with calls.recorded(job.recorder.device, self.steps) as recorded:
            yield from job.recorder.window(Amount(self.steps))
        return PassResult(calls=recorded)


class TakeChecksums(NamedTuple):
    steps: int

    def run(self, job: Job) -> Routine:
        taken = yield from checksums.collect(job.recorder, job.runner, self.steps)
        return PassResult(checksums=taken)


class ListSamples(NamedTuple):
    seconds: float

    def prepare(self, job: Job) -> None:
        job.watch_loaders()

    def run(self, job: Job) -> Routine:
        yield from job.first_step()  # which shows the DataLoader, however deep it lies
        loader = job.data_loader()
        found = None if loader is None else samples.collect(loader, self.seconds, job.recorder.beat)
        return PassResult(samples=found)


class SaveModelAndBatch(NamedTuple):
    """Take one step, and reply with the path of a file that has its batch and its model."""

    def run(self, job: Job) -> Routine:
        import torch

        found: Dict[str, Any] = {}

        def noting(model: Any, call: Callable[[], Any]) -> Any:
            found.setdefault("model", getattr(model, "_orig_mod", model))
            return call()

        job.recorder.on_fetch.append(lambda _, batch: found.update(batch=batch))
        with models.calls_through(noting):
            yield
        path = os.path.join(scratch.folder(), "model-and-batch.pt")
        torch.save(found, path)
        return path


class Finish(NamedTuple):
    pass
