"""What a job's whole run is made of, as seen in a full run or estimated from a shorter one."""

from typing import NamedTuple

STARTUP, STEPS, BETWEEN_EPOCHS, END = "startup", "steps", "between_epochs", "end"
VALIDATION, CHECKPOINT = "validation", "checkpoint"


class Part(NamedTuple):
    """One part of a job's total time, such as start-up or validation."""

    kind: str  # one of those above
    seconds: float  # in the whole run
    times: float
    first_step: int  # the number of steps taken before this part first occurs
    is_apart: bool  # whether a comparison leaves it out of a step's time


class Outline(NamedTuple):
    """A job's number of steps, and the breakdown of its total time."""

    steps: int
    parts: list[Part]  # the steps are among them only after a full run
    is_endless: bool = False  # the run's length is not known, so this is only a part of it
