"""The command that records a trace of a running job."""

from dataclasses import dataclass

from slowbook.worker.passes import operators
from slowbook.worker.process.job import Command, Job
from slowbook.worker.recorder import Routine
from slowbook_diagnose.traces.inside.traced import STEP_MARK


@dataclass(frozen=True)
class RecordTrace(Command):
    """The command that records `steps` steps of a running job with PyTorch's profiler."""

    steps: int

    def within(self, most_steps: int) -> "RecordTrace":
        """Return a copy of this profiling command that fits in a script of `most_steps` steps."""
        return RecordTrace(max(1, min(self.steps, most_steps - 3)))

    def run(self, job: Job) -> Routine:
        """Profile some steps with call stacks, and return the trace's path."""
        import torch

        with operators.profiler(job.recorder.device, with_stack=True) as profiler:
            # The first step is not counted: in it the profiler starts, and the GPU's queue fills.
            for _ in range(self.steps + 1):
                yield
                # A step ends within the optimizer's own annotation, so it gets a mark, not a span.
                with torch.profiler.record_function(STEP_MARK):
                    pass
            job.recorder.device.synchronize()
        path = operators.exported(profiler)
        yield  # an annotation that opens under one profiler must not close under the next
        return path
