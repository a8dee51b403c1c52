"""Records of which phase and source line a job was in, and when. Times are in seconds."""

from collections.abc import Mapping
from typing import NamedTuple

from slowbook.records.location import Location

IN_BACKWARD = "the backward pass"  # a `Place.within`, until the forward line is known
WAITING = "waiting"  # for another rank: a phase in a rank's own time breakdown
ROLLOUT = "rollout"  # running the model in its environment, to collect data to train on
HELD_OUT = "validation data"  # waiting for a validation's loader, which is reported as data
BUILDING = "building a model"  # a value of `Place.within`
IMPORTING = "importing"  # a library: a phase of the start-up
GRADIENTS = "the all-reduce of gradients"  # a `Place.within`, in the communication phase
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
    """The phase, source line and library function to which some of a job's time belongs."""

    phase: str
    location: Location | None  # the user's innermost line
    within: str  # the library's module, transform or callback that this line is in, if any
    loop_line: Location | None  # the statement of the training loop that led there
    is_fetch: bool = False


class Moment(NamedTuple):
    """A stack sample, reduced to its phase and source line, with the time that it covers."""

    start: float
    seconds: float
    step: int  # counted from the job's start
    place: Place
    page_faults: int = 0


class Operation(NamedTuple):
    """The calls of one torch function from one line and phase, per step. Times are the host's."""

    place: Place
    name: str
    calls: float
    small_calls: float
    seconds: float
    backward_seconds: float
    arithmetic_seconds: float  # forward and backward, on large tensors, without dispatch
    unread_seconds: float = 0.0  # in calls whose results nothing read
    ungraded_seconds: float = 0.0  # forward and backward, on rows whose gradient was zero


class Frame(NamedTuple):
    """A frame of a sampled call stack: a line of the user's, or a library function with line 0."""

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
    # Each stack as indices into `frames`, outermost first, with its share of the time.
    stacks: list[tuple[list[int], float]] = []
