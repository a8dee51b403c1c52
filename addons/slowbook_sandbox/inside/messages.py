"""What a guarded job says to the warden that watches it."""

from typing import Any, NamedTuple, Optional

from slowbook.records.location import Location

OWN, OUTSIDE = "own", "outside"
REFUSED = "Network is unreachable (slowbook lets a job only read, by HTTP)"


class Held(NamedTuple):
    """It comes with the descriptor of the held calls; or with none, to ask if they can be read."""

    pid: int
    protects_files: bool


class Reaching(NamedTuple):
    """Asks whether an address is the job's `OWN`, or `OUTSIDE`."""

    pid: int
    address: Any  # a path, or a host's number and a port
    is_stream: bool


class LookUp(NamedTuple):
    host: str


class Attempt(NamedTuple):
    """Something that the job would have sent."""

    what: str
    address: str
    line: Optional[Location]
    stops: bool = True  # if not, the job was told that there is no network, and went on

    def __str__(self) -> str:
        verb = "open" if self.what.startswith("a connection") else "send"
        where = " at {}".format(self.line) if self.line else ""
        return "The job tried to {} {} to {}{}".format(verb, self.what, self.address, where)


class Variable(NamedTuple):
    name: str
    value: str


class Program(NamedTuple):
    pid: int
    line: Optional[Location]  # that started it
