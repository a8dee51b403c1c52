"""Where a job was, and when. Times are in seconds."""

from collections.abc import Mapping
from typing import NamedTuple

from slowbook.records.location import Location

IN_BACKWARD = "the backward pass"  # what a place is within, until its forward line is known
WAITING = "waiting"  # for another rank: a phase in a rank's own time breakdown
ROLLOUT = "rollout"  # running the model in its environment, to collect data to train on
HELD_OUT = "validation data"  # waiting for a validation's loader, which a finding counts as data
BUILDING = "building a model"  # what a place may be within
IMPORTING = "importing"  # a library: a phase of the start-up
GRADIENTS = "the all-reduce of gradients"  # what a place of communication may be within
PAGE_FAULT_SECONDS = 1e-6  # about the least that one takes
# The names of some operations.
CONVOLUTIONS = ("conv2d", "conv_transpose2d")
PRODUCTS = ("linear", "matmul", "bmm", "addmm", "conv1d", "conv2d", "multi_head_attention_forward")
# The phases that do not come with every step.
APART = ("validation", "checkpoint")


class LineTime(NamedTuple):
    during: str  # of work beside the step: thread, worker or restart; or a wait: sync or transfer
    location: Location
    seconds: float
    within: str = ""  # the library's function that the line is in


class Place(NamedTuple):
    """Where the job can be, and what it is doing there."""

    phase: str
    location: Location | None  # the user's innermost line
    within: str  # the library's module, transform or callback that this line is in, if any
    loop_line: Location | None  # the statement of the training loop that led there
    is_fetch: bool = False


class Moment(NamedTuple):
    """A sample of the stack, with the time that it stands for."""

    start: float
    seconds: float
    step: int  # counted from the job's start
    place: Place
    page_faults: int = 0


class Operation(NamedTuple):
    """The calls of one torch function at one place, in one step. Times are the host's."""

    place: Place
    name: str
    calls: float
    small_calls: float
    seconds: float
    backward_seconds: float
    arithmetic_seconds: float  # of both, in calls on large tensors, and without their dispatch
    unread_seconds: float = 0.0  # in calls whose results nothing read
    ungraded_seconds: float = 0.0  # of both, on rows whose gradient was zero


class Frame(NamedTuple):
    """A running line of the user's, or a function of a library, whose line is 0."""

    name: str  # with its class
    file: str  # a library's is named from its package
    line: int


class Timeline(NamedTuple):
    moments: list[Moment]
    numbers: list[int]  # of the steps that they cover
    operations: list[Operation]  # none if the job is compiled
    trains: bool = True
    sources: Mapping[str, str] = {}  # the text of the user's lines, by path:line
    frames: list[Frame] = []
    stacks: list[tuple[list[int], float]] = []  # places in `frames`, outermost first; and a share
