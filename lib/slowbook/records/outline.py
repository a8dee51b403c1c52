"""What the uncut run is made of, as worked out from a rehearsal. Seconds are for all of it."""

from typing import List, NamedTuple, Optional, Tuple

from .location import Location

STARTUP, STEPS, BETWEEN_EPOCHS, END = "startup", "steps", "between_epochs", "end"


class Part(NamedTuple):
    kind: str  # one of those above, or of a `Stretch`
    where: Optional[Location]
    seconds: float
    times: float
    first_step: int  # before which it first comes
    is_apart: bool  # whether a comparison leaves it out of a step's time


class Outline(NamedTuple):
    steps: int
    parts: List[Part]  # all but the steps themselves, which a rehearsal is too short to time well
    paces: List[Tuple[int, float]]  # from each of these steps on, the seconds that one took
    is_endless: bool = False
