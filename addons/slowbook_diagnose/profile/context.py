"""What a diagnosis is given, and how it asks a job for something that may fail."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slowbook.errors import SendingRefused, WorkloadError, last_line
from slowbook.explain.results import Result
from slowbook.measure.bench import Bench
from slowbook.measure.running import RunningTrial
from slowbook.worker.process.job import Command
from slowbook_diagnose.profile.inside.recording import OWN_FAILURE


@dataclass(frozen=True)
class Context:
    bench: Bench
    precision: float  # the least gain that counts, as a share
    has_budget: bool  # whether the user gave a time budget, which is never exceeded
    keep: Callable[[Result], object]  # keeps a result for the final diagnosis
    note: Callable[[str, str], None]  # records a caveat, from its code and text
    not_run: Callable[[str, str], None]  # records what was skipped, and why
    tell: Callable[[list[str]], None]  # shows lines to the user at once


@dataclass
class InterventionFailed(Exception):
    """The job's process failed while slowbook probed or changed it, and must be relaunched."""

    name: str
    why: str


def ask(running: RunningTrial, command: Command) -> list[Any]:
    """Send a command to the running job, and return each rank's reply.

    If the job fails during a probe (a measurement) or a switch (a temporary change), raise
    `InterventionFailed` with the name of that probe or switch.
    """
    try:
        return running.ask(command)
    except WorkloadError as error:
        if isinstance(error, SendingRefused) or not running.process.attempting:
            raise
        message = last_line(error)
        why = message if message.startswith(OWN_FAILURE) else f"the job failed with it: {message}"
        raise InterventionFailed(running.process.attempting, why) from error
