"""The messages between slowbook and its processes. A job's commands are in worker/commands.py."""

from typing import Any, Dict, List, NamedTuple, Optional

from slowbook.records.location import Location
from slowbook.records.machine import Facts, Usage
from slowbook.records.steps import Window


# To a parent.
class StartTrial(NamedTuple):
    """Asks a parent to start a trial's process."""

    folder: str
    variables: Dict[str, str]  # for a fork of a warm parent, only slowbook's own
    command: Optional[List[str]] = None  # of a new interpreter


class EndTrial(NamedTuple):
    """Asks a parent to end a trial's process group."""

    pid: int
    grace_seconds: float


# To a new trial.
class DescribeDevice(NamedTuple):
    """Asks a new process to find a device and describe it."""

    device: str


class JobLength(NamedTuple):
    """What an earlier launch showed about a script that ends, or is stopped, before we are done."""

    most_steps: Optional[int] = None
    # What ends a step. A short inference job shows this only by ending.
    marked_by: Optional[str] = None


# Replies.
class JobEnded(NamedTuple):
    """Says that the script has ended, after this many steps."""

    steps: int
    marked_by: Optional[str]


class SavedProgress(NamedTuple):
    """Lets a new launch resume the running command from this point."""

    changes: Dict[str, Any]  # to the fields of the running command


class InterventionBegun(NamedTuple):
    """Says that a probe or fix is being applied, so that a failure can be blamed on it."""

    name: str  # empty once that is over


class Ready(NamedTuple):
    pass


class Alive(NamedTuple):
    pass


class Child(NamedTuple):
    pid: int
    status: Optional[int] = None  # once it has ended: its exit code, or minus the signal


class RunReply(NamedTuple):
    """The steps that were recorded for one command."""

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
    modules: Dict[str, str]  # the file of each that it imported, if a change has asked for them


class Failure(NamedTuple):
    text: str
    crowded: bool = False  # it might have run if it had been alone
    bad_input: bool = False


class BlockedSend(NamedTuple):
    """Something that the job would have sent, had a sandbox not stopped it."""

    what: str
    address: str
    line: Optional[Location]
    stops: bool = True  # if not, the job was told that there is no network, and went on

    def __str__(self) -> str:
        verb = "open" if self.what.startswith("a connection") else "send"
        where = " at {}".format(self.line) if self.line else ""
        return "The job tried to {} {} to {}{}".format(verb, self.what, self.address, where)
