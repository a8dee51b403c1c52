"""What slowbook and its processes say to each other. A job's commands are in worker/commands.py."""

from typing import Any, Dict, List, NamedTuple, Optional

from slowbook.records.location import Location
from slowbook.records.machine import Facts, Usage
from slowbook.records.steps import Window


# To a parent.
class Fork(NamedTuple):
    folder: str
    variables: Dict[str, str]  # for a fork of a warm parent, only slowbook's own
    command: Optional[List[str]] = None  # of a new interpreter


class End(NamedTuple):
    pid: int
    grace_seconds: float


# To a new trial.
class Probe(NamedTuple):
    device: str


class Span(NamedTuple):
    """What an earlier start has shown of a script that ends, or sends, before we are done."""

    most_steps: Optional[int] = None
    marked_by: Optional[str] = None  # a short job that only infers shows that by ending


# Replies.
class Ended(NamedTuple):
    steps: int
    marked_by: Optional[str]


class Progress(NamedTuple):
    changes: Dict[str, Any]  # to the fields of the running command


class Attempting(NamedTuple):
    """If the job fails from here on, it may be for this intervention of ours."""

    name: str  # empty once that is over


class Ready(NamedTuple):
    pass


class Alive(NamedTuple):
    pass


class Child(NamedTuple):
    pid: int
    status: Optional[int] = None  # once it has ended: its exit code, or minus the signal


class Windows(NamedTuple):
    warmup: Optional[Window]
    timed: Optional[Window]


class Ending(NamedTuple):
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


class Attempt(NamedTuple):
    """Something that the job would have sent, had a sandbox not stopped it."""

    what: str
    address: str
    line: Optional[Location]
    stops: bool = True  # if not, the job was told that there is no network, and went on

    def __str__(self) -> str:
        verb = "open" if self.what.startswith("a connection") else "send"
        where = " at {}".format(self.line) if self.line else ""
        return "The job tried to {} {} to {}{}".format(verb, self.what, self.address, where)
