"""Where the uncut run would be by now, and what the rehearsal's time stands for."""

import contextlib
from collections import defaultdict
from typing import Any, Callable, Dict, Iterator, List, Optional

from ....records.location import Location
from ....records.rehearsal import OURS, Repeat, Stretch

# Some of what is tallied.
STEPS, BACKWARD_PASSES, EVALUATIONS, ROWS, NUMBERS = "steps", "backward", "calls", "rows", "numbers"


class Ledger:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        # When a loop skips some turns, each of these grows by what those turns would have added.
        self.tally: Dict[Any, float] = defaultdict(float)
        self.movers: Dict[Any, Callable[[int], object]] = {}  # which tell the job of that, by key
        self.activity = 0  # changes with each step or evaluation, so that idle turns cost little
        self.steps_run = 0
        self.is_in_a_model = self.is_skipping = False
        self.follows_a_loop = self.is_endless = self.cut_evaluations = False
        self.has_seen_every_turn = True  # or has at least looked at each for a branch
        self.counts: Dict[str, int] = defaultdict(int)
        self.stretches: List[Stretch] = []
        self.repeats: List[Repeat] = []
        self._counted_by: Dict[int, Callable[[], float]] = {}  # by a stretch's place

    @property
    def number(self) -> int:
        return round(self.tally[STEPS])

    def note(self, key: Any) -> None:
        self.tally[key] += 1
        self.activity += 1

    def move(self, amounts: Dict[Any, float]) -> None:
        for key, amount in amounts.items():
            self.tally[key] += amount
            if key in self.movers and round(amount):
                self.movers[key](round(amount))

    @contextlib.contextmanager
    def spent_on(
        self,
        kind: str,
        where: Optional[Location] = None,
        is_apart: bool = False,
        true_count: Optional[Callable[[], float]] = None,
    ) -> Iterator[None]:
        """`true_count` will say how often the uncut run does that, where a loop's turns do not."""
        start = self.clock()
        try:
            yield
        finally:
            if true_count:
                self._counted_by[len(self.stretches)] = true_count
            self.stretches.append(Stretch(kind, start, self.clock(), where, None, is_apart))

    def ours(self) -> Any:
        return self.spent_on(OURS)

    def all_stretches(self) -> List[Stretch]:
        stretches, counters = list(self.stretches), list(self._counted_by.values())
        for place, count in list(self._counted_by.items()):
            times = max(1.0, count() / counters.count(count))
            stretches[place] = stretches[place]._replace(times=times)
        return stretches
