"""The commands that the library sends to a running job."""

import os
from typing import Any, Callable, Dict, Optional

from slowbook.records.messages import RunReply
from slowbook.records.passes import PassResult
from slowbook.records.steps import Amount
from slowbook.worker import models
from slowbook.worker.passes import calls, checksums, operators, samples
from slowbook.worker.process import scratch
from slowbook.worker.process.job import Command, Job
from slowbook.worker.recorder import Routine


class RunSteps(Command):
    """Run warm-up steps and then timed steps."""

    def __init__(self, warmup: Optional[Amount], timed: Optional[Amount]) -> None:
        self.warmup, self.timed = warmup, timed

    def run(self, job: Job) -> Routine:
        """Run the warm-up and the timed steps, and return their times."""
        # No pause between the two, since a loader would prefetch during it.
        warmup = timed = None
        if self.warmup:
            _, warmup = yield from _window(job, self.warmup._replace(watch=True))
        if self.timed:
            _, timed = yield from _window(job, self.timed)
        return RunReply(warmup, timed)


def _window(job: Job, amount: Amount) -> Routine:
    """Run the requested steps on every rank, and return the steps and their `Window` of times."""
    with job.recorder.team.in_strides(1 if amount.seconds else amount.steps):
        return (yield from job.recorder.window(amount))


class ProfileOperators(Command):
    """Run some steps under the PyTorch profiler."""

    def __init__(self, steps: int, with_trace: bool = False) -> None:
        self.steps, self.with_trace = steps, with_trace

    def within(self, most_steps: int) -> "ProfileOperators":
        """Return this command, shortened to fit a script of `most_steps` steps."""
        return self.replace(steps=min(self.steps, most_steps - 1))

    def run(self, job: Job) -> Routine:
        """Run steps under torch's profiler, and return each operator's time."""
        with operators.profiler(job.recorder.device) as profiler:
            yield from job.recorder.window(Amount(self.steps))
        summary = operators.summary(profiler, self.steps)
        if self.with_trace and job.recorder.device.type == "cuda":
            return summary._replace(trace=operators.exported(profiler), steps=self.steps)
        return summary


class RecordCalls(Command):
    """Record every operator call in some steps."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def within(self, most_steps: int) -> "RecordCalls":
        """Return this command, shortened to fit a script of `most_steps` steps."""
        return RecordCalls(min(self.steps, most_steps - 1))

    def run(self, job: Job) -> Routine:
        """Run steps, and return each operator call with its arguments."""
        with calls.recorded(job.recorder.device, self.steps) as recorded:
            yield from job.recorder.window(Amount(self.steps))
        return PassResult(calls=recorded)


class TakeChecksums(Command):
    """Take fingerprints of the batches and outputs of some steps."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def run(self, job: Job) -> Routine:
        """Run steps, and return fingerprints of their batches and outputs."""
        taken = yield from checksums.collect(job.recorder, self.steps)
        return PassResult(checksums=taken)


class ListSamples(Command):
    """List the samples that the job's DataLoader gives."""

    needs_torch = True

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def prepare(self, job: Job) -> None:
        """Patch DataLoader, so that the loaders that the job creates and iterates are tracked."""
        job.watch_loaders()

    def run(self, job: Job) -> Routine:
        """Iterate over the job's DataLoader, and return fingerprints of its samples."""
        yield from job.first_step()  # a step reveals the DataLoader, however it is wrapped
        loader = job.data_loader()
        collected = (
            None if loader is None else samples.collect(loader, self.seconds, job.recorder.beat)
        )
        return PassResult(samples=collected)


class SaveModelAndBatch(Command):
    """Run one step, and reply with the path of a file that holds its batch and model."""

    def run(self, job: Job) -> Routine:
        """Run one step, and save the model and the batch that it used."""
        import torch

        outputs: Dict[str, Any] = {}

        def noting(model: Any, call: Callable[[], Any]) -> Any:
            """Call a model, and remember it if it is the first model called in the step."""
            outputs.setdefault("model", getattr(model, "_orig_mod", model))
            return call()

        job.events.after_fetch.append(lambda _, batch: outputs.update(batch=batch))
        with models.calls_through(noting):
            yield
        path = os.path.join(scratch.folder(), "model-and-batch.pt")
        torch.save(outputs, path)
        return path


class Finish(Command):
    """Report the trial's summary, and exit."""
