"""What a rehearsal saw. Steps are numbered, and things are counted, as in the uncut run."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from .location import Location
from .passes import Samples

Sketch = List[float]  # a few sums that stand for a tensor

# How a rehearsal can end. After the first two, every training step has had its turn.
FINISHED, HELD_BACK, UNFINISHED, FAILED = "finished", "held back", "unfinished", "failed"
# What a stretch of time can be spent on. The first is slowbook's, and counts for nothing.
OURS, VALIDATION, CHECKPOINT, BRANCH = "ours", "validation", "checkpoint", "branch"
WORKERS = "workers"  # waiting for them, which a few steps do not show at its true rate


class Weight(NamedTuple):
    name: str
    shape: List[int]
    start: Sketch


class Update(NamedTuple):
    """One step of an optimizer."""

    settings: List[Dict[str, str]]  # of each group of weights
    weights: List[int]  # their places in `Rehearsal.weights`
    gradients: List[Sketch]
    changes: List[Sketch]


class Output(NamedTuple):
    shape: List[int]
    sketch: Sketch


class Work(NamedTuple):
    """All that the job did from the end of one step to the end of the next, or to its own end."""

    number: int
    ended: float
    follows_a_loop: bool  # one that trained has ended meanwhile, as at the end of an epoch
    batches: List[str]  # digests of those that loaders gave
    losses: List[float]
    updates: List[Update]
    frozen_layer: str  # one that acts otherwise in eval mode, and was in it while it trained
    evaluated: List[float]  # the rows, and the numbers, that models gave and no gradient reached
    outputs: List[Output]  # the first few of those
    saves: int
    draws: str  # a digest of how far the random generators moved


class Stretch(NamedTuple):
    kind: str
    start: float
    end: float
    where: Optional[Location] = None
    # For one that comes on the step's number: how many of the uncut run it stands for.
    times: Optional[float] = None
    is_apart: bool = False  # whether a comparison leaves it out of a step's time


class Repeat(NamedTuple):
    """A turn of a loop, which also stands for turns that were skipped."""

    start: float
    end: float
    skipped: float
    is_one_step: bool = False  # whose own time is taken from a longer measurement


class Branch(NamedTuple):
    """One that was not reached, though its condition varies."""

    where: Location
    digest: str  # of its code, and of the functions and constants that it names
    names: List[str]  # all that it uses
    assigned: List[str]


class LoaderUse(NamedTuple):
    made_at: Optional[Location]
    shuffles: bool
    batch_bytes: int
    samples: Optional[List[int]]  # in an epoch, and how many of them are distinct
    stream: Optional[Samples]  # an iterable dataset's content
    fetch_changes: str  # in words; empty if a fetch changes nothing
    changed_between_epochs: str
    reads: List[str]  # the names of the attributes and globals that a fetch can reach
    inspected_at: Optional[Location]  # which reads its sampler or its batch size


class Seed(NamedTuple):
    where: Location
    value: str


class Rehearsal(NamedTuple):
    ending: str
    why: str  # in words, unless it finished
    began: float = 0.0
    steps: Sequence[Work] = ()
    after: Optional[Work] = None  # the last step
    weights: Sequence[Weight] = ()
    saved: Optional[Sketch] = None  # the tensors of the last save
    counts: Dict[str, int] = {}  # of epochs, validations and saves that were really run
    planned: Dict[str, int] = {}  # what a trainer's settings come to, in words and numbers
    is_endless: bool = False  # a training loop had no end that could be told
    cut_evaluations: bool = False
    stretches: Sequence[Stretch] = ()
    repeats: Sequence[Repeat] = ()
    unreached: Sequence[Branch] = ()
    loaders: Sequence[LoaderUse] = ()
    seeds: Sequence[Seed] = ()
    collected_bytes: int = 0  # the most that one of its calls of gc.collect() freed
    moments: Sequence[Any] = ()  # samples of its stack, if a diagnosis asked for them

    @property
    def is_whole(self) -> bool:
        return self.ending in (FINISHED, HELD_BACK)
