"""How an arm of a diagnosis differs from the job as it is. No file is written."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from slowbook.records.steps import Step
from slowbook.worker.process.job import Job
from slowbook_diagnose.profile.inside.lab import Lab
from slowbook_diagnose.scripts.inside import sources


class Patched(NamedTuple):
    """Python reads the patched text wherever it would read one of these files."""

    sources: dict[str, str]  # the bytes as Latin-1, by the real path
    flags: list[str]

    def before_start(self, job: Job) -> None:
        target = job.start.target
        if self.flags:
            arguments = [*(target.arguments or ()), *self.flags]
            job.start = job.start._replace(target=target._replace(arguments=arguments))
        sources.replace(self.sources)


class HeldOn(NamedTuple):
    """A fix that could not be written is switched on after the first step."""

    switch: Any

    def prepare(self, job: Job) -> None:
        job.watch_loaders()
        lab, end_step, held = Lab(job, 0.0), job.recorder.end_step, contextlib.ExitStack()
        held.enter_context(lab.noting_models())

        def ending(*signals: Any) -> Step:
            if job.recorder.count == 0:
                held.close()
            step = end_step(*signals)
            if job.recorder.count == 1:
                held.enter_context(self.switch.on(lab))
            return step

        vars(job.recorder)["end_step"] = ending


class WholeTime(NamedTuple):
    """Validation and checkpoints count as part of the step in which they fall."""

    def prepare(self, job: Job) -> None:
        end_step = job.recorder.end_step

        def ending(*signals: Any) -> Step:
            step = end_step(*signals)
            whole = step.step + step.validation + step.checkpoint
            return step._replace(step=whole, validation=0.0, checkpoint=0.0)

        vars(job.recorder)["end_step"] = ending
