"""The summary of one process's profiler trace. Seconds are for one step."""

from typing import NamedTuple

from slowbook.records.location import Location

STEP_MARK = "slowbook: a step ends"  # in a trace that slowbook records
# What a GPU is doing. Time in which several of these overlap counts towards the first one listed.
PARTS = COMPUTING, COMMUNICATING, COPYING, IDLE = "computing", "communicating", "copying", "idle"


class Charge(NamedTuple):
    """An entry of a step's time breakdown: seconds, and the code that they are attributed to.

    That code launched the GPU's work or, if the GPU was idle, kept it waiting.
    """

    part: str
    cause: str  # the kind of slowness that this time counts towards, if any
    phase: str
    location: Location | None  # the user's innermost line
    module: str
    operator: str  # as the job called it; or else a library's function, or an annotation
    seconds: float


class Kernel(NamedTuple):
    name: str
    operator: str  # the innermost
    calls: float
    seconds: float


class Bar(NamedTuple):
    """One labelled bar of a timeline plot. `lane` is its row, such as "host" or "GPU"."""

    lane: str
    label: str
    start: float
    seconds: float


class TraceSummary(NamedTuple):
    """One process's trace, reduced to a step's time breakdown, its kernels and a timeline."""

    device: str | None  # None if the trace has no work of a GPU's
    rank: int | None
    world_size: int | None
    steps: list[float]  # each one's seconds. With none, the whole trace counts as one
    charges: list[Charge]
    kernels: list[Kernel]  # on a CPU, its operators
    collective_seconds: float  # whether or not they overlap with computation
    counts: dict[str, float]  # for evidence, by name
    timeline: list[Bar]  # of a usual step
    lacks: list[str]  # what a better trace would have; diagnosis.py words each
    collectives_by_step: list[float] = []  # the seconds in collectives of each of `steps`

    @property
    def step_seconds(self) -> float:
        """The total time of one step."""
        return sum(charge.seconds for charge in self.charges)

    def seconds_in(self, *parts: str) -> float:
        """Return the seconds per step that the GPU spends in the given states, such as idle."""
        return sum(charge.seconds for charge in self.charges if charge.part in parts)
