"""What a running job can be asked to do. Each `run` is a generator that returns the reply.

A command that has `prepare` is given the job as soon as that has imported torch. One that has
`within` can be fitted to a script that ends after so many steps.
"""

from typing import NamedTuple, Optional

from ..records.messages import Windows
from ..records.passes import PassResult
from ..records.steps import Amount
from .passes import calls, checksums, operators, samples
from .process.job import Job
from .recorder import Routine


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

    def within(self, most_steps: int) -> "ProfileOperators":
        return ProfileOperators(min(self.steps, most_steps - 1))

    def run(self, job: Job) -> Routine:
        with operators.profiler(job.recorder.device) as profiler:
            yield from job.recorder.window(Amount(self.steps))
        return operators.summary(profiler, self.steps)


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


class Finish(NamedTuple):
    pass
