"""The results of untimed commands, such as profiling. Times and counts are for one step."""

from typing import List, NamedTuple, Optional, Sequence


class Operator(NamedTuple):
    name: str
    within: str  # the operator as the job called it
    calls: float
    host_seconds: float
    device_seconds: float


class OperatorCall(NamedTuple):
    name: str
    arguments: str  # as Python source code
    shapes: str
    seconds: float


class OutputFingerprint(NamedTuple):
    """An output tensor's shape, and a few numbers that summarize its values.

    Outputs may differ by rounding, so these numbers are compared with a tolerance.
    """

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
    """The result of an untimed command, such as profiling. Each command fills in its own fields."""

    operators: Sequence[Operator] = ()
    gpu_busy_seconds: Optional[float] = None
    trace: str = ""  # the profiler trace's path, until slowbook has read the GPU's times from it
    steps: int = 0  # in that trace
    calls: Sequence[OperatorCall] = ()
    checksums: Sequence[Checksum] = ()
    samples: Optional[LoaderSamples] = None
