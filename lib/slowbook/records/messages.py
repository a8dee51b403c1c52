"""What slowbook and its processes say to each other. A job's commands are in worker/commands.py."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from .machine import Facts, Usage
from .steps import Window


class Target(NamedTuple):
    path: str
    function: Optional[str] = None  # None for a script
    arguments: Optional[List[str]] = None
    folder: str = "."  # in which it runs
    module: Optional[str] = None  # what `python -m` would be given; if installed, it has no path
    cells: Optional[List[str]] = None  # a notebook's, as plain Python
    launcher: Optional[List[str]] = None  # the module that starts its ranks, and that one's options

    def source(self) -> str:
        if self.cells is not None or not self.path:
            return "\n".join(self.cells or ())
        with open(self.path, errors="replace") as file:
            return file.read()


# To a parent.
class Fork(NamedTuple):
    pass


class Preload(NamedTuple):
    modules: List[str]


class End(NamedTuple):
    pid: int
    grace_seconds: float


class Dismiss(NamedTuple):
    pass


# To a new fork.
class Probe(NamedTuple):
    device: str


class Start(NamedTuple):
    target: Target
    device: str
    settings: Dict[str, Any]
    seed: int
    overrides: Dict[str, Any]
    switches: Sequence[Any]  # records whose `prepare` is given the job before it starts
    patience_seconds: float
    planned: Any = None  # the untimed command that will follow, which may need to prepare
    checkout: Any = None  # of the commit whose code it is to import


# From a script to the ranks that it starts.
class Guarded(NamedTuple):
    level: str
    began: float
    changes: Dict[str, str]  # for each cache, the real folder that holds what is added to it


class Launch(NamedTuple):
    size: int
    folder: str  # the trial's
    port: int
    guard: Guarded


# Replies.
class Joined(NamedTuple):
    rank: int
    size: int
    pid: int


class Left(NamedTuple):
    """A spawned process has ended with no step, so it was only a helper."""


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
    imported: List[str]  # slow imports that a parent could make once, for all later trials
    code: Dict[str, str]  # a digest of each of the user's files that it imported, by its path
    ranks: int = 1


class Failure(NamedTuple):
    text: str
    crowded: bool = False  # it might have run if it had been alone
    bad_input: bool = False
