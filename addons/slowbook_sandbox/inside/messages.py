"""The messages from a sandboxed job to its supervisor."""

from typing import Any, Dict, NamedTuple, Optional

from slowbook.records.location import Location

OWN, EXTERNAL = "own", "outside"
REFUSED = "Network is unreachable (slowbook lets a job only read, by HTTP)"


class Listener(NamedTuple):
    """Passes the seccomp listener's descriptor. With none, it asks if our memory can be read."""

    pid: int
    protects_files: bool


class AddressQuery(NamedTuple):
    """Asks whether an address is the job's own or external."""

    pid: int
    address: Any  # a path, or a host's number and a port
    is_stream: bool


class LookUp(NamedTuple):
    host: str


class Variable(NamedTuple):
    name: str
    value: str


class Program(NamedTuple):
    pid: int
    line: Optional[Location]  # that started it


class SharedSandbox(NamedTuple):
    """What the ranks that a job starts need to know of its sandbox."""

    level: str
    began: float
    changes: Dict[str, str]  # for each cache, the real folder that holds what is added to it
