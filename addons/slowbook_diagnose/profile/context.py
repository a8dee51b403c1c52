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
    has_budget: bool  # one that the user gave, which is never exceeded
    keep: Callable[[Result], object]  # for the finding
    note: Callable[[str, str], None]  # a caveat's code and text
    not_run: Callable[[str, str], None]  # what, and why
    tell: Callable[[list[str]], None]  # the user, at once


@dataclass
class InterventionFailed(Exception):
    """The job's process failed during a probe or a switch. It has to be started again."""

    name: str
    why: str


def ask(running: RunningTrial, command: Command) -> list[Any]:
    """Send a command, and return each rank's reply. A failure during a probe or switch names it."""
    try:
        return running.ask(command)
    except WorkloadError as error:
        if isinstance(error, SendingRefused) or not running.process.attempting:
            raise
        message = last_line(error)
        why = message if message.startswith(OWN_FAILURE) else f"the job failed with it: {message}"
        raise InterventionFailed(running.process.attempting, why) from error
