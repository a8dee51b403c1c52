"""The changes that apply fixes to a measured job. No file is written."""

import contextlib
from dataclasses import dataclass

from slowbook.worker.process.job import Job, JobChange
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.switches import Switch
from slowbook_diagnose.scripts.inside import sources
from slowbook_diagnose.scripts.inside.target import JobTarget


@dataclass(frozen=True)
class Patched(JobChange):
    """Makes Python read patched text instead of the user's files, and adds command-line flags."""

    sources: dict[str, str]  # the bytes as Latin-1, by the real path
    flags: list[str]

    def before_start(self, job: Job) -> None:
        """Have the job run the patched source, with the fix's flags."""
        target = JobTarget.of(job.start.target)
        if self.flags:
            arguments = [*target.arguments, *self.flags]
            job.start = job.start._replace(target=target.replace(arguments=arguments))
        sources.replace(self.sources)


@dataclass(frozen=True)
class SwitchedOn(JobChange):
    """Applies a fix at run time, after the first step, when it cannot be written as an edit."""

    needs_torch = True

    switch: Switch

    def prepare(self, job: Job) -> None:
        """Arrange for a fix to be applied to the running job after its first step."""
        live, held = LiveJob(job, 0.0), contextlib.ExitStack()
        held.enter_context(live.noting_models())

        def switch_on(steps: int) -> None:
            """Apply the fix after the first step, which has shown what models the job has."""
            if steps == 1:
                held.close()
                held.enter_context(self.switch.on(live))

        job.events.after_step.append(switch_on)


@dataclass(frozen=True)
class IncludePauses(JobChange):
    """Counts validation and checkpoints as part of the step in which they happen."""

    def before_start(self, job: Job) -> None:
        """Count validation and checkpoints in the timed steps."""
        job.recorder.times_pauses = True
