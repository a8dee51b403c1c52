"""What slowbook and its processes say to each other. A job's commands are in worker/commands.py."""

import tokenize
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from slowbook.records.machine import Facts, Usage
from slowbook.records.steps import Window


class Copy(NamedTuple):
    """A running notebook's variables, on which one cell or one function is run."""

    path: str
    search_path: List[str]
    names: List[str]  # of all the notebook's variables, which a fix must leave alone


class Target(NamedTuple):
    path: str
    function: Optional[str] = None  # None for a script
    arguments: Optional[List[str]] = None
    folder: str = "."  # in which it runs
    module: Optional[str] = None  # what `python -m` would be given; if installed, it has no path
    cells: Optional[List[str]] = None  # a notebook's, as plain Python
    launcher: Optional[List[str]] = None  # the module that starts its ranks, and that one's options
    copy: Optional[Copy] = None  # then only the last cell is run

    def source(self) -> str:
        if self.cells is not None or not self.path:
            return "\n".join(self.cells or ())
        with tokenize.open(self.path) as file:
            return file.read()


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


class Start(NamedTuple):
    target: Target
    device: str
    settings: Dict[str, Any]
    seed: int
    overrides: Dict[str, Any]
    switches: Sequence[Any]  # each has `before_start`, or `prepare` for when torch is imported
    patience_seconds: float
    planned: Any = None  # the untimed command that will follow, which may need to prepare
    checkout: Any = None  # of the commit whose code it is to import
    span: Span = Span()
    is_bundled: bool = False  # one of the workbook's own workloads, unedited
    keeps_memory: bool = False  # glibc never returns freed memory, so it causes no page faults
    is_a_workload_cell: bool = False  # which runs with whatever guard the machine has
    allow_network: bool = False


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
    modules: Dict[str, str]  # in a commit's checkout: the file of each that it imported


class Failure(NamedTuple):
    text: str
    crowded: bool = False  # it might have run if it had been alone
    bad_input: bool = False
