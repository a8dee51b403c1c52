"""The recording of one process of a job. Times are in seconds."""

from typing import Any, NamedTuple

from slowbook.records.location import Location
from slowbook.records.steps import Step
from slowbook_diagnose.profile.inside.evidence import Evidence
from slowbook_diagnose.profile.inside.timeline import LineTime, Timeline
from slowbook_diagnose.traces.inside.traced import TraceSummary
from slowbook_diagnose.training.inside.outline import Outline

# Raise VERSION with any change but a new field that has a default, and migrate in storage.py.
VERSION = 5
OWN_FAILURE = "slowbook's own code failed, with"


class Loader(NamedTuple):
    num_workers: int
    persistent_workers: bool
    prefetch_factor: int
    pin_memory: bool
    iterable: bool
    made_at: Location | None
    by_trainer: bool
    batches: int | None = None  # in an epoch
    batch_size: int | None = None  # if torch's own BatchSampler makes the batches
    in_order: bool | None = None  # None before torch 2.6


class HeldOut(NamedTuple):
    """The validation DataLoader that the job waits for most."""

    loader: Loader
    starting: float  # the share of that wait in which a pass begins or ends


class Option(NamedTuple):
    """One of the job's own flags, from argparse or Hydra."""

    name: str
    flag: str  # Hydra's end in "="
    value: Any
    sets: str | None = None  # for a flag that takes no value: the one that it gives, as code


class Origins(NamedTuple):
    options: list[Option]
    settings: dict[str, Location | None]  # the line that made a trainer's settings, by class
    models: list[list[Location]]  # the user's lines that made each model, the innermost first


class Recording(NamedTuple):
    first: Step
    warmup: list[Step]
    steps: list[Step]
    compiles: list[int]  # graphs compiled by the end of each of those steps, the first included
    distinct_shapes: int
    epoch_steps: int | None
    batches_a_step: int
    background: bool
    threads: int
    threads_set_at: Location | None
    cores: int  # this rank's share of the CPU cores
    on_gpu: bool
    loader: Loader | None = None
    other_threads: list[LineTime] = []  # what they did while the job waited for a batch
    timeline: Timeline = Timeline([], [], [])
    marked_by: str = "build"
    rank: int = 0
    origins: Origins = Origins([], {}, [])
    evidence: Evidence = Evidence()
    left_out: dict[str, str] = {}  # why each skipped probe was skipped, by its name
    # Names in scripts/inside/hooks.py that the job's library versions lack.
    missing_hooks: list[str] = []
    traced: TraceSummary | None = None  # on a GPU
    threads_constant: str = ""  # as module.NAME, if a library set the threads from one
    held_out: HeldOut | None = None
    free_bytes: int = 0  # on the job's device
    capability: list[int] = []  # of its GPU
    # These three come from a full run, a dry run or the job's first steps.
    dataset_is_changed: bool = False
    outline: Outline | None = None
    rest: Timeline = Timeline([], [], [])  # start-up, validation and checkpoints


def own_failure(error: Exception) -> str:
    """Describe an error in slowbook's own code, in one line."""
    message = str(error).strip().partition("\n")[0]
    return f"{OWN_FAILURE} {type(error).__name__}: {message}"
