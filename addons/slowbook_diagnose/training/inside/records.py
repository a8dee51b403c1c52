"""What a full run, a dry run or a job's first steps recorded. Steps are numbered from 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from slowbook.records.location import Location

Fingerprint = list[float]  # a few sums that stand for a tensor

FULL_RUN, DRY_RUN, FIRST_STEPS = "full run", "dry run", "first steps"
# How a run can end. Only a run that is FINISHED has reached the script's end.
FINISHED, OUT_OF_TIME, STOPPED = "finished", "out of time", "stopped"
FAILED, OUR_FAILURE = "failed", "our failure"


class Weight(NamedTuple):
    """A parameter, or a buffer such as a running mean."""

    name: str
    shape: list[int]
    start: Fingerprint


class Snapshot(NamedTuple):
    """The job's state after one step. The snapshot at a script's end counts as one more step."""

    step: int
    changes: list[Fingerprint]  # of each weight, since its start
    result: Fingerprint  # the latest loss or, with no backward pass, the sum of the models' outputs
    settings: list[dict[str, str]]  # of the optimizers' groups
    batch: str  # a digest of the latest batch
    random_state: str  # a digest
    memory_bytes: int  # of the process and its workers
    gpu_bytes: int


class Save(NamedTuple):
    """One checkpoint that the job saved: when, at which line, and a summary of its tensors."""

    step: int
    where: Location | None
    shapes: list[list[int]]
    tensors: list[Fingerprint]


class Seed(NamedTuple):
    """A line of the user's code that seeds a random generator, or makes one with no seed."""

    where: Location
    value: str  # empty if that line gives none


class Outputs(NamedTuple):
    """What a run of the job produced: weights, losses, checkpoints, printed lines and so on."""

    weights: Sequence[Weight] = ()
    snapshots: Sequence[Snapshot] = ()
    losses: Sequence[float] = ()  # of every step
    validations: Sequence[int] = ()  # the steps before which a trained model ran in eval mode
    saves: Sequence[Save] = ()
    printed: Sequence[tuple[int, str]] = ()  # each line that has a digit, and the step before it
    seeds: Sequence[Seed] = ()
    peak_bytes: int = 0
    gpu_peak_bytes: int = 0


class StepTime(NamedTuple):
    """The time from the end of one step to the end of the next. The first includes start-up."""

    seconds: float
    validation: float  # this and `checkpoint` are included in `seconds`
    checkpoint: float
    is_new_epoch: bool
    skipped: float = 0.0  # an estimate for the validation batches that a dry run left out


class Shortening(NamedTuple):
    """The steps that a dry run skipped by ending each epoch after a few batches."""

    cuts: Sequence[tuple[int, float]] = ()  # where a loader was ended: the step, and its samples
    skipped_steps: float | None = 0.0  # None if a loader has no length
    is_mid_epoch: bool = False  # whether the job left its last epoch before its loader ran out
    planned: dict[str, int] = {}  # the steps, validations and checkpoints that a trainer states


class LoaderUse(NamedTuple):
    """How the job uses one dataset. A path is a name such as `dataset.transform.strength`."""

    made_at: Location | None
    shuffles: bool
    fetch_changes: str = ""  # in words; empty if fetching a sample changes nothing
    changed_by_the_job: str = ""  # a path
    generator: str = ""  # the path of a random generator that the dataset has for itself
    names: Sequence[str] = ()  # of the variables and attributes that a fetch can reach
    inspected_at: Location | None = None  # a line that reads its sampler or its batch size


class CoveredFile(NamedTuple):
    """A source file's text, and the ranges of it that were executed."""

    source: str
    # Each piece of code that ran: its first line and column, its last line and column, and the
    # steps before it first ran. Before Python 3.12 the columns are -1.
    ran: list[list[int]]


class TrainingRun(NamedTuple):
    """The record of a full run, a dry run or a job's first steps: its ending, times and outputs."""

    ending: str
    why: str = ""  # why the run ended, unless it finished
    times: Sequence[StepTime] = ()
    end_seconds: float = 0.0  # after the last step
    shortening: Shortening = Shortening()
    line_seconds: dict[str, dict[str, float]] = {}  # of any lines that were timed
    # A run that is only timed leaves the fields below empty.
    outputs: Outputs = Outputs()
    loaders: Sequence[LoaderUse] = ()
    coverage: dict[str, CoveredFile] = {}  # by the file's path
    samples: Sequence[Any] = ()  # samples of the call stack, if they were asked for

    @property
    def steps(self) -> int:
        """The number of steps that the run took."""
        return len(self.times)

    @property
    def seconds(self) -> float:
        """The run's total time."""
        return sum(step.seconds for step in self.times) + self.end_seconds

    @property
    def reached_end(self) -> bool:
        """Whether the script ran to its end."""
        return self.ending == FINISHED

    @property
    def kind(self) -> str:
        """How much of the job this run covered: "full run", "dry run" or "first steps"."""
        if self.shortening.cuts:
            return DRY_RUN
        return FULL_RUN if self.reached_end else FIRST_STEPS
