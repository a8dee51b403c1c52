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
    """Has Python read the patched text in place of these files, and adds flags to the command."""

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
    """Turns a fix's switch on after the first step. It is for a fix that could not be written."""

    needs_torch = True

    switch: Switch

    def prepare(self, job: Job) -> None:
        """Arrange for the fix's switch to be turned on after the job's first step."""
        live, held = LiveJob(job, 0.0), contextlib.ExitStack()
        held.enter_context(live.noting_models())

        def switch_on(steps: int) -> None:
            """Turn the switch on, once the first step has shown which models the job has."""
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
