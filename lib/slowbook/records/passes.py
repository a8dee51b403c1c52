"""The results of the untimed passes. Times and counts are for one step."""

from typing import List, NamedTuple, Optional, Sequence


class Operator(NamedTuple):
    name: str
    within: str  # the operator as the job called it
    calls: float
    host_seconds: float
    device_seconds: float


class OperatorCall(NamedTuple):
    name: str
    arguments: str  # as source
    shapes: str
    seconds: float


class OutputFingerprint(NamedTuple):
    """Outputs may differ by rounding, so their fingerprints are compared with a tolerance."""

    shape: List[int]
    fingerprint: List[float]


class Checksum(NamedTuple):
    batch: List[str]
    output: List[OutputFingerprint]


class EpochDigest(NamedTuple):
    ordered: str
    any_order: str


class LoaderSamples(NamedTuple):
    epochs: List[EpochDigest]  # of the sampler's indices; none for an iterable dataset
    content: List[str]
    complete: bool  # whether `content` covers a whole epoch


class PassResult(NamedTuple):
    """Each pass fills in its own fields."""

    operators: Sequence[Operator] = ()
    gpu_busy_seconds: Optional[float] = None
    trace: str = ""  # the path of one, until slowbook has read the GPU's times from it
    steps: int = 0  # in that trace
    calls: Sequence[OperatorCall] = ()
    checksums: Sequence[Checksum] = ()
    samples: Optional[LoaderSamples] = None
