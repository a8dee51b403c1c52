"""The records of trials and experiments."""

from dataclasses import dataclass, field

from slowbook.measure.arm import Arm
from slowbook.records.machine import Facts, Usage
from slowbook.records.messages import BlockedSend, JobLength
from slowbook.records.passes import PassResult
from slowbook.records.steps import Window


@dataclass
class Trial:
    """The measurements from running one variant once, in its own process."""

    arm: str
    round: int  # 0 is the calibration and any check; the trials of one round form a pair
    seed: int
    method: str
    facts: Facts
    usage: Usage
    startup_seconds: float = 0.0
    warmup: Window | None = None
    windows: list[Window] = field(default_factory=list)
    background: bool = False
    epoch_steps: int | None = None
    found: PassResult = PassResult()  # the result of any untimed command, such as profiling
    output: str = ""
    rank: int = 0  # the rank that these times come from
    ranks: int = 1
    code: dict[str, str] = field(default_factory=dict)  # digests by path, the script's first
    is_sized: bool = True  # False if batch sizes are unknown, so that each batch counts as 1
    modules: dict[str, str] = field(default_factory=dict)  # files by name; it is not stored
    span: JobLength = JobLength()
    unsent: list[BlockedSend] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The total time of the timed steps."""
        return sum(window.seconds for window in self.windows)

    @property
    def wait_seconds(self) -> float:
        """The time in which the trial's timed steps waited for data."""
        return sum(sum(window.wait_seconds) for window in self.windows)

    @property
    def steps(self) -> int:
        """The number of timed steps."""
        return sum(len(window.start) for window in self.windows)

    @property
    def size(self) -> float:
        """The total batch size of the timed steps, in samples or the workload's own unit."""
        return sum(sum(window.size) for window in self.windows)

    @property
    def step_times(self) -> list[float]:
        """Each timed step's seconds, with the wait for its batch."""
        pairs = (zip(w.wait_seconds, w.step_seconds, strict=True) for w in self.windows)
        return [wait + step for window in pairs for wait, step in window]

    @property
    def warmup_steps(self) -> int:
        """The number of untimed warm-up steps."""
        return len(self.warmup.start) if self.warmup else 0

    @property
    def fixed_seconds(self) -> float:
        """The time outside the timed steps: start-up, warm-up and exit."""
        return self.startup_seconds + (self.warmup.seconds if self.warmup else 0.0)

    @property
    def on_gpu(self) -> bool:
        """Whether the trial ran on a GPU."""
        return self.facts.device.type == "cuda"

    def seconds_per(self, unit: str = "step") -> float:
        """Return the mean seconds per step, or per unit of batch size for any other `unit`."""
        return self.seconds / (self.steps if unit == "step" else self.size)


@dataclass
class Experiment:
    """All the trials of one comparison, sweep or other measurement."""

    name: str
    kind: str
    arms: tuple[Arm, ...]
    sources: dict[str, str]  # the text of each workload file when it was measured
    folder: str
    method: str = "whole"
    reason_to_run_separately: str | None = None
    trials: list[Trial] = field(default_factory=list)  # all of them, the calibration's too
    counted_rounds: list[int] = field(default_factory=list)
    partial_epoch: bool = False
    seconds: float = 0.0
    seconds_per_round: float = 0.0
    set_up_seconds: float = 0.0  # spent on launching scripts, and not counted in the budget
    forks: bool = False  # whether its trials were forked from a process that had imported torch
    spans: dict[str, JobLength] = field(default_factory=dict)  # by the variant's label
    others_share: float = 0.0  # of our cores, taken by processes that are not ours

    @property
    def most_steps(self) -> int | None:
        """The number of steps in the shortest script, if any has been seen to end."""
        return min(filter(None, (span.most_steps for span in self.spans.values())), default=None)

    def code(self, arm: Arm) -> dict[str, str]:
        """Return a hash of each of the user's files that a variant imported, by its path."""
        trials = (trial for trial in self.trials if trial.arm == arm.label)
        return {path: digest for trial in trials for path, digest in trial.code.items()}

    def counted(self, arm: Arm) -> list[Trial]:
        """Return the trials of a variant that count towards the result, in the order they ran."""
        return [t for t in self.trials if t.arm == arm.label and t.round in self.counted_rounds]
