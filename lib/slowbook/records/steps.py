"""The records of steps. Times are in seconds."""

from typing import Any, Dict, List, NamedTuple, Optional

from slowbook.records.machine import Sensors

Signals = Optional[Dict[str, Any]]  # the plain values that a step returned, by its own names
PAUSES = ("validation_seconds", "checkpoint_seconds")  # the keys in `Signals` for a script's steps


class Amount(NamedTuple):
    """How long to run: at least this many steps and seconds, unless `limit_seconds` comes first."""

    steps: int
    seconds: float = 0.0
    limit_seconds: float = float("inf")
    watch: bool = False  # look for background threads and workers after every step
    most_steps: float = float("inf")


class Step(NamedTuple):
    start: float
    wait: float  # for training batches
    restart: float  # the part of `wait` in which an epoch ended or began
    step: float  # the rest of the step, without validation and checkpoints
    validation: float
    checkpoint: float
    size: float
    epoch: int
    new_epoch: bool
    signals: Signals = None


class Window(NamedTuple):
    """The measurements of consecutive steps, with the device synchronized before and after.

    Each list has one item for each step.
    """

    seconds: float  # without validation and checkpoints
    start: List[float]
    wait_seconds: List[float]
    step_seconds: List[float]
    device_seconds: List[Optional[float]]
    size: List[float]
    epoch: List[int]
    signals: List[Signals]
    page_faults: int
    system_seconds: float
    sensors: Sensors
