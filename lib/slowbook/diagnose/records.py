"""What an examined job sends back. Times are in seconds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..records.location import Location
from ..records.steps import Step

IN_BACKWARD = "the backward pass"  # what a place is within, until its forward line is known
WAITING = "waiting"  # for another rank: a phase of a rank's own account


class Loader(NamedTuple):
    num_workers: int
    persistent_workers: bool
    prefetch_factor: int
    pin_memory: bool
    iterable: bool
    made_at: Location | None
    by_trainer: bool
    batches: int | None = None  # in an epoch
    shuffles: bool = False
    batch_size: int | None = None  # if torch's own BatchSampler makes the batches
    in_order: bool | None = None  # None before torch 2.6


class LoaderAlone(NamedTuple):
    """The loader, timed with no step behind it."""

    seconds: list[float]  # for each batch
    cpu_seconds: float  # of the training process, for one batch
    start_seconds: float


class LineTime(NamedTuple):
    during: str  # of work beside the step: thread, worker or restart; or a wait: sync or transfer
    location: Location
    seconds: float
    within: str = ""  # the library's function that the line is in


class ReplayTime(NamedTuple):
    """A step on batches that were loaded beforehand, and then the very same step again."""

    first: float
    again: float


class ThreadTime(NamedTuple):
    threads: int
    seconds: float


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


class Operation(NamedTuple):
    """The calls of one torch function at one place, in one step. On a GPU, times are the GPU's."""

    place: Place
    name: str
    calls: float
    small_calls: float
    seconds: float
    backward_seconds: float
    arithmetic_seconds: float  # of both, in calls on large tensors, and without their dispatch


class Timeline(NamedTuple):
    moments: list[Moment]
    numbers: list[int]  # of the steps that they cover
    operations: list[Operation]  # none if the job is compiled
    epoch_end: list[Moment]  # of an epoch that was ended early, where none ended in the stretch
    trains: bool = True
    sources: Mapping[str, str] = {}  # the text of the user's lines, by path:line


class Option(NamedTuple):
    """One of the job's own flags, from argparse or Hydra."""

    name: str
    flag: str  # Hydra's end in "="
    value: Any
    sets: str | None = None  # for a flag that takes no value: the one that it gives, as code


class Origins(NamedTuple):
    options: list[Option]
    settings: dict[str, Location | None]  # where a framework's were made, by their class
    models: list[list[Location]]  # the user's lines that led to each, the innermost first


class Examined(NamedTuple):
    first: Step
    warmup: list[Step]
    steps: list[Step]
    compiles: list[int]  # graphs compiled by the end of each of those steps, the first included
    distinct_shapes: int
    epoch_steps: int | None
    batches_a_step: int
    background: bool
    dataset_is_changed: bool
    threads: int
    threads_set_at: Location | None
    cores: int  # a rank's part of them
    on_gpu: bool
    loader: Loader | None = None
    in_process: LoaderAlone | None = None
    in_a_worker: LoaderAlone | None = None
    lines: list[LineTime] = []
    replay_times: list[ReplayTime] = []
    thread_times: list[ThreadTime] = []  # a replayed step's, on the job's own count and on fewer
    evidence: dict[str, Any] = {}  # by the kind of cause: the record that its `look` returned
    timeline: Timeline = Timeline([], [], [], [])
    marked_by: str = "build"
    left_out: list[str] = []  # passes for which one start of the script has too few steps
    rank: int = 0
    gpu_tail_seconds: float = 0.0  # of a step, in which its GPU stands until all have gradients
    origins: Origins = Origins([], {}, [])
