"""The messages from a sandboxed job to its supervisor."""

from typing import Any, Dict, NamedTuple, Optional

from slowbook.records.location import Location

OWN, EXTERNAL = "own", "outside"
REFUSED = "Network is unreachable (slowbook lets a job only read, by HTTP)"


class Listener(NamedTuple):
    """A message that passes the seccomp listener's descriptor to the sandbox's supervisor.

    Sent without a descriptor, it asks whether the supervisor can read the sender's memory.
    """

    pid: int
    protects_files: bool


class AddressQuery(NamedTuple):
    """Asks the sandbox's supervisor whether a socket address is the job's own or external."""

    pid: int
    address: Any  # a Unix socket's path, or an IP address and a port
    is_stream: bool


class LookUp(NamedTuple):
    host: str


class Variable(NamedTuple):
    name: str
    value: str


class Program(NamedTuple):
    pid: int
    line: Optional[Location]  # the line of code that started the subprocess


class SharedSandbox(NamedTuple):
    """What the ranks that a job starts need to know of its sandbox."""

    level: str
    began: float
    changes: Dict[str, str]  # for each cache, the real folder that holds what is added to it
