"""What a cause is, and how the files in causes/ are found."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import causes
from ..records.location import Location

if TYPE_CHECKING:
    from ..worker.recorder import Routine
    from .job.lab import Lab
    from .observation import Observation
    from .patch import Patch

# What a fix may change, the mildest first. The last two are never in a patch.
CHANGES = ("nothing", "rounding", "sample order", "precision", "behaviour")
COMPILING = "torch.compile"  # the group that is tried last, and only on a large budget


class Found(NamedTuple):
    """A cause, as it is in this job."""

    kind: str
    share: float  # of the job's time
    where: Location | None  # the line to change
    what: str  # a sentence's subject, which "takes 40% of the time" can follow
    evidence: str
    remedy: str = ""  # a change of code, which "Try this:" can lead into
    gain: float | None = None  # the share that the remedy would save, if that is less
    sentence: str = ""  # in place of the usual one, which gives the share and the line
    pattern: str = ""  # code to follow, where only the author can write the fix
    rank: int | None = None  # if it is one rank's


class Candidate(NamedTuple):
    """A fix, as it is proposed for this job."""

    change: str
    predicted_time_ratio: float | None
    advice: str  # what the user should write, once it is confirmed
    outside: dict[str, Any] | None = None  # the same change, as an arm takes it
    switch: Any = None  # a record whose `on(lab)` is a context manager, if it can be switched
    write: Callable[[Patch], None] | None = None  # it raises `Unwritable` where it cannot
    changes: str = "nothing"  # one of CHANGES
    group: str = ""  # fixes that share it are alternatives
    age: int = 0  # the steps after which its gain shows
    is_for_author: bool = False  # only measured: the switch imitates what the author would write
    # How it could change the job after the steps that are checked. It is then never in the patch.
    risk: str = ""
    kind: str = ""  # of the cause that proposed it, which is filled in

    @property
    def is_apart(self) -> bool:
        return self.is_for_author or self.changes in CHANGES[-2:]


class Unwritable(Exception):
    """Says why a fix cannot be written into the source, in words that "since" can lead into."""


class Cause:
    """`watch` and `look` run in the job's process; `weigh` and `fixes` in slowbook's."""

    kind: str
    see_also: tuple[str, ...] = ()  # notebooks of the workbook
    least_share = 0.08  # a fix for less could hardly be confirmed at 5%
    explains: tuple[str, ...] = ()  # kinds whose measure would count this one's time again
    looks_first = False  # whether `look` needs what `watch` noted in the timed stretch itself
    replays = False  # whether `look` needs `lab.replay`, and so runs with the loader idle

    def watch(self, lab: Lab) -> None:
        """Called before any of the user's code runs."""

    def look(self, lab: Lab) -> Routine:
        """Run steps, with `yield from`, and return a record of what they showed."""
        yield from ()

    def weigh(self, seen: Observation, evidence: Any) -> Found | None:
        """`evidence` is what `look` returned."""
        return None

    def fixes(self, seen: Observation, evidence: Any, found: Found | None) -> list[Candidate]:
        return []

    def remarks(self, seen: Observation, evidence: Any) -> dict[str, str]:
        """Return, by title, what is worth saying though it costs too little to be a cause."""
        return {}


def all_causes() -> list[Cause]:
    names = sorted(module.name for module in pkgutil.iter_modules(causes.__path__))
    modules = [importlib.import_module(f"{causes.__name__}.{name}") for name in names]
    return [
        each()
        for module in modules
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, Cause) and each.__module__ == module.__name__
    ]
