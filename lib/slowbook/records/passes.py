"""What the untimed passes find. Times and counts are for one step."""

from typing import Dict, List, NamedTuple, Optional, Sequence


class Operator(NamedTuple):
    name: str
    within: str  # the operator as the job called it
    calls: float
    host_seconds: float
    device_seconds: float


class Call(NamedTuple):
    name: str
    arguments: str  # as source
    shapes: str
    seconds: float


class Moments(NamedTuple):
    """Outputs may differ by rounding, so they get sums that can be compared with a tolerance."""

    shape: List[int]
    sums: List[float]


class Checksum(NamedTuple):
    batch: List[str]
    output: List[Moments]


class EpochDigest(NamedTuple):
    ordered: str
    any_order: str


class Samples(NamedTuple):
    epochs: List[EpochDigest]  # of the sampler's indices; none for an iterable dataset
    content: List[str]
    complete: bool  # whether `content` covers a whole epoch


Sketch = List[float]  # a few sums that stand for a tensor


class Update(NamedTuple):
    """One step of an optimizer. Each list of sketches has one for every weight."""

    losses: int  # how many had been seen by then
    settings: List[Dict[str, str]]  # of each group of weights
    weights: List[Sketch]  # beforehand; kept only for the first update
    gradients: List[Sketch]
    changes: List[Sketch]


class Training(NamedTuple):
    losses: List[float]
    updates: List[Update]
    outputs: List[Sketch]  # of its models, if it does not train


class PassResult(NamedTuple):
    """Each pass fills in its own fields."""

    operators: Sequence[Operator] = ()
    gpu_busy_seconds: Optional[float] = None
    calls: Sequence[Call] = ()
    checksums: Sequence[Checksum] = ()
    samples: Optional[Samples] = None
    training: Optional[Training] = None
