"""The messages between slowbook and its processes. A job's commands are in worker/commands.py."""

from typing import Any, Dict, List, NamedTuple, Optional

from slowbook.records.location import Location
from slowbook.records.machine import Facts, Usage
from slowbook.records.steps import Window


# To a parent process, which launches trials.
class StartTrial(NamedTuple):
    """Asks a parent process to start a trial's process."""

    folder: str
    variables: Dict[str, str]  # environment variables; a fork gets only the SLOWBOOK_ ones
    command: Optional[List[str]] = None  # of a new interpreter


class EndTrial(NamedTuple):
    """Asks a parent process to end a trial's process group."""

    pid: int
    grace_seconds: float


# To a new trial.
class DescribeDevice(NamedTuple):
    """Asks a new process to find a device and describe it."""

    device: str


class JobLength(NamedTuple):
    """How many steps a script runs before it ends or is stopped, as seen in an earlier launch."""

    most_steps: Optional[int] = None
    # What ends a step. A short inference job shows this only by ending.
    marked_by: Optional[str] = None


# Replies.
class JobEnded(NamedTuple):
    """Says that the script has ended, after this many steps."""

    steps: int
    marked_by: Optional[str]


class SavedProgress(NamedTuple):
    """Reports a command's progress, so that the command can resume if the job is relaunched."""

    changes: Dict[str, Any]  # to the fields of the running command


class InterventionBegun(NamedTuple):
    """Says which diagnostic test or fix is being applied, so that a failure can be blamed on it."""

    name: str  # empty once the test or fix has ended


class Ready(NamedTuple):
    pass


class Alive(NamedTuple):
    pass


class Child(NamedTuple):
    pid: int
    status: Optional[int] = None  # once it has ended: its exit code, or minus the signal


class RunReply(NamedTuple):
    """The times of the warm-up steps and the timed steps that one command ran."""

    warmup: Optional[Window]
    timed: Optional[Window]


class TrialSummary(NamedTuple):
    """What a trial reports as it finishes."""

    facts: Facts
    usage: Usage
    background: bool
    epoch_steps: Optional[int]
    code: Dict[str, str]  # a digest of each of the user's files that it imported, by its path
    ranks: int
    is_sized: bool  # whether the size of every step is known
    modules: Dict[str, str]  # the file of each imported module, if an add-on asked for them


class Failure(NamedTuple):
    text: str
    crowded: bool = False  # the job lacked memory or the device, so it might succeed alone
    bad_input: bool = False


class BlockedSend(NamedTuple):
    """A job's attempt to open a connection or send data, which the sandbox blocked."""

    what: str
    address: str
    line: Optional[Location]
    stops: bool = True  # if not, the job was told that there is no network, and went on

    def __str__(self) -> str:
        verb = "open" if self.what.startswith("a connection") else "send"
        where = " at {}".format(self.line) if self.line else ""
        return "The job tried to {} {} to {}{}".format(verb, self.what, self.address, where)
