"""What each probe (one extra measurement of the running job) returns. Times are in seconds."""

from collections.abc import Sequence
from typing import NamedTuple

from slowbook.records.location import Location
from slowbook.records.passes import Operator
from slowbook_diagnose.profile.inside.timeline import LineTime

LEAST_TRIMMABLE = 0.3  # the share of the padded width, past the longest row, worth cutting
# The names of a `DebugMode`.
ANOMALY, PROFILER, TRACEMALLOC = "anomaly detection", "torch's profiler", "tracemalloc"
CPROFILE, BLOCKING = "cProfile", "CUDA_LAUNCH_BLOCKING"


class GrowingValue(NamedTuple):
    """A container, array, autograd graph or list of hooks that got larger with every step."""

    what: str
    where: Location | None
    a_step: float
    unit: str
    has_tensors: bool


class GrowthEvidence(NamedTuple):
    growing_values: list[GrowingValue]
    does_more: bool  # a list that is filled anew in each step has grown, as an episode's does
    memory: list[tuple[int, int]]  # a step's number, and the bytes in use after it


class DebugMode(NamedTuple):
    name: str
    turned_on_at: Location | None
    ratio_without: float | None  # None where it cannot be switched off


class EmbeddingUse(NamedTuple):
    made_at: Location | None
    rows: int
    rows_used: int
    share_of_weights: float  # of all that the optimizers update


class PaddingStats(NamedTuple):
    width: float
    mean_length: float
    longest: float  # in a batch, on average
    padded_at: Location | None = None
    part: float = 1.0  # the share of the inputs of that shape that are padded at all


class FasterForm(NamedTuple):
    name: str
    made_at: Location | None
    option: str
    time_ratio: float
    held_as: str = ""  # how the user's code can name it, such as agent.policy.optimizer


class Accumulation(NamedTuple):
    batches: int  # in a step, each of which has its gradients all-reduced
    backward: Location | None


class UnusedParameterSearch(NamedTuple):
    made_at: Location | None
    seconds: float  # of a step


class DdpOverhead(NamedTuple):
    accumulation: Accumulation | None
    search: UnusedParameterSearch | None


class Loading(NamedTuple):
    tensors_a_batch: int
    worker_cores: int | None  # that all the workers may use between them
    collated_at: Location | None
    can_index_batches: bool = False  # whether one indexing of the dataset gives a whole batch


class ReplayTime(NamedTuple):
    """The seconds of a step on preloaded batches, and of the very same step run again."""

    first: float
    again: float


class ThreadTime(NamedTuple):
    threads: int
    seconds: float


class CallSummary(NamedTuple):
    """A summary of the few steps in which every torch call was recorded."""

    input_elements: int = 0  # that the models were given
    has_channels_first: bool = False  # in any convolution
    autotunes: bool = False  # cuDNN
    saved_bytes: int = 0  # the most that a step could keep for its backward pass
    weighing_lines: list[Location] = []  # lines that compute attention weights and drop them
    gpu_free_bytes: int = 0
    checkpointing_set_at: Location | None = None  # if a trainer's settings may have turned it on
    product_types: list[str] = []  # the dtypes of its matrix products and convolutions


class RepeatedCall(NamedTuple):
    """A function or a module that was given the same inputs again, and gave the same result."""

    name: str
    called_at: Location
    defined_at: Location | None  # None for a module
    share: float  # of the time in which it was watched
    calls: int
    distinct: int  # sets of inputs among those calls

    def includes(self, line: Location | None) -> bool:
        """Say whether a source line makes the repeated call, or is in the repeated function."""
        if line is None or self.defined_at is None:
            return line == self.called_at
        return line == self.called_at or line._replace(line=self.defined_at.line) == self.defined_at


class ArrayInfo(NamedTuple):
    """A tensor or an array that a line or an operator made."""

    shape: list[int]
    dtype: str
    nbytes: int


class ResultHistory(NamedTuple):
    """The first, last and largest arrays that a series of calls returned.

    It covers only the dtype and number of dimensions that had the most bytes.
    """

    first: ArrayInfo
    last: ArrayInfo
    largest: ArrayInfo
    calls: int
    rises: int  # calls whose result was larger than the one before

    @property
    def is_growing(self) -> bool:
        """Whether nearly every call returned a larger array than the call before.

        At least seven must have, since a few may do so by chance.
        """
        return self.rises >= max(7, 0.8 * (self.calls - 1))


class Callee(NamedTuple):
    """A library's function, or an operator of torch, as one line calls it."""

    name: str
    calls: float  # per step, among the steps that call it
    share_of_steps: float  # the share of the steps that call it
    results: ResultHistory | None = None
    within: str = ""  # of an operator: the library's function that calls it, if any
    seconds: float = 0.0  # of an operator, in such a step, without its backward pass


class WatchedLine(NamedTuple):
    """How often one slow source line ran, what it called and what it made.

    In a loader's worker, a batch stands for a step.
    """

    location: Location
    runs: float  # in a step that reaches the line
    share_of_steps: float  # the share of the steps that reach the line
    called_from: Location | None  # if only one line calls its function
    results: ResultHistory | None
    functions: list[Callee]
    operators: list[Callee]


class Prefix(NamedTuple):
    called_at: Location | None
    share: float  # the share of the model's input that repeats its previous input


class SteadySamples(NamedTuple):
    """A dataset whose samples are the same each time, and draw no random numbers."""

    samples: int
    sample_bytes: float
    seconds: float  # to make one
    share: float  # of the time of a batch; the rest is collating


class Faults(NamedTuple):
    """A step's page faults and system seconds, before and after glibc keeps freed memory."""

    counts: tuple[float, float]
    seconds: tuple[float, float]


class Rate(NamedTuple):
    """A trainer's setting for how often it logs, or evaluates."""

    phase: str
    name: str
    value: int
    where: Location | None


class LoaderTimes(NamedTuple):
    seconds: list[float]  # for each batch
    cpu_seconds: float  # of the training process, for one batch
    start_seconds: float


class LoaderAlone(NamedTuple):
    """The DataLoader's times with no training step, in the main process and in a worker.

    A dataset may work in only one of the two.
    """

    in_process: LoaderTimes | None = None
    in_a_worker: LoaderTimes | None = None
    lines: list[LineTime] = []  # sampled in the main process, if the workers could not be


class Evidence(NamedTuple):
    """The results of the probes (extra measurements of the running job), a field for each.

    A field keeps its default if its probe found nothing, or was skipped.
    """

    growth: GrowthEvidence | None = None
    calls: CallSummary = CallSummary()
    ddp: DdpOverhead | None = None
    debugging: list[DebugMode] = []
    embeddings: list[EmbeddingUse] = []
    optimizer: FasterForm | None = None
    padding: PaddingStats | None = None
    rates: list[Rate] = []
    repeated: RepeatedCall | None = None
    prefix: Prefix | None = None
    steady_samples: SteadySamples | None = None
    unweighed_ratio: float | None = None  # the step time ratio with need_weights=False
    faults: Faults | None = None
    workers: list[LineTime] = []
    lines: list[WatchedLine] = []
    gpu_trace: str = ""  # its path, until slowbook has read it
    replay: list[ReplayTime] = []
    fewer_threads: list[ThreadTime] = []  # step times on the job's thread count, then on fewer
    loading: Loading = Loading(0, None, None)
    operators: Sequence[Operator] = ()
    loader_alone: LoaderAlone = LoaderAlone()
