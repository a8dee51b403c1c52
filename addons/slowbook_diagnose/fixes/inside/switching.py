"""The command that times a few steps under each switch: a fix applied to the running job."""

import contextlib
import functools
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from slowbook.records.steps import Amount
from slowbook.worker.process.job import Command, Job
from slowbook.worker.recorder import Routine
from slowbook_diagnose.fixes.inside import (
    switches,  # noqa: F401 - loaded before the job's modules can hide those that it imports
)
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.switches import Switch

OPENING_STEPS = 3  # of each launch, before the first round


class NamedSwitch(NamedTuple):
    change: str
    switch: Switch | None  # None for the job as it is


@dataclass(frozen=True)
class TimeSwitches(Command):
    """Times a few steps with each fix switched on in turn. Replies with step times by fix."""

    needs_torch = True

    switches: list[NamedSwitch]
    held: list[NamedSwitch]  # fixes that stay on throughout. A later command may add more
    lead_in: Amount
    timed: Amount
    step_seconds: float  # the job's usual time for a step

    def prepare(self, job: Job) -> None:
        """Create the object that switches fixes on and off, before the job's code runs."""
        job.prepared = Switchboard(LiveJob(job, 0.0))

    def run(self, job: Job) -> Routine:
        """Time a few steps with each fix switched on in turn, and return the times."""
        return job.prepared.run(self)


class Switchboard:
    """Keeps the fixes that won earlier tests switched on, and times other fixes on top of them."""

    def __init__(self, live: LiveJob) -> None:
        self._live, self._has_opened = live, False
        self._holding, self._held = contextlib.ExitStack(), 0

    def run(self, asked: TimeSwitches) -> Routine:
        """Time a few steps with each requested fix on in turn, and return step times by fix."""
        live = self._live
        if not self._has_opened:
            self._has_opened = True
            yield from live.job.first_step()
            live.set_pace(asked.step_seconds)
            with live.noting_models():
                yield from live.steps(OPENING_STEPS - 1)
        for change, switch in asked.held[self._held :]:
            with live.attempting(change):
                self._holding.enter_context(_on(switch, live))
        self._held = len(asked.held)

        def measure(change: str) -> Routine:
            """Return the mean seconds per step, data waiting included, with the named fix on."""
            yield from live.recorder.team.gather()  # so that every rank switches at the same step
            with live.attempting(change):
                variant = functools.partial(_on, dict(asked.switches)[change], live)
                steps = yield from live.block(variant, asked.lead_in, asked.timed)
            return max(statistics.fmean(step.wait + step.step for step in steps), 1e-9)

        return (yield from live.interleave(dict(asked.switches), measure, most_rounds=1))


def _on(switch: Switch | None, live: LiveJob) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that applies a fix to the running job, or does nothing for None."""
    return contextlib.nullcontext() if switch is None else switch.on(live)
