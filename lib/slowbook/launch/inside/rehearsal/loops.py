"""A loop takes its first few turns, those in which a branch goes another way, and its last."""

import collections
import itertools
import math
import time
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from ....records.rehearsal import VALIDATION, Repeat, Stretch
from ....worker import stacks
from ....worker.batches import length
from ....worker.process import identity
from ....worker.team import Team
from .comparisons import Comparisons
from .ledger import BACKWARD_PASSES, EVALUATIONS, NUMBERS, ROWS, STEPS, Ledger

FIRST_EPOCHS, FIRST_EVALUATIONS = 2, 5
TURNS_AT_A_BRANCH = 2  # the second shows what the branch has left behind, such as eval mode
MOST_STEPS_FOR_BRANCHES = 120
# Skipping takes the items from the loop's iterator, so that an `enumerate` counts them.
MOST_SKIPPED, MOST_SKIPPED_BY_RANKS, SKIPPING_SECONDS = 3000000, 200000, 1.5
MOST_IDLE = 500  # times that a loop runs with no model, after which it is left alone
FED = "fed"  # in the tally: the batches that loaders gave


class Mark(NamedTuple):
    turn: int
    time: float
    tally: Dict[Any, float]
    readings: int


class Period(NamedTuple):
    """The turns from one step to the next: one, unless gradients are accumulated."""

    start: Mark
    end: Mark

    @property
    def turns(self) -> int:
        return self.end.turn - self.start.turn

    def added(self, key: Any) -> float:
        return self.end.tally.get(key, 0) - self.start.tally.get(key, 0)


class Loops:
    def __init__(self, ledger: Ledger, comparisons: Comparisons, asked: Any) -> None:
        self.ledger, self.comparisons, self.asked = ledger, comparisons, asked
        self.team = Team()
        self.running: List[Loop] = []
        self.idle: Dict[int, int] = collections.Counter()  # by the site
        self.endless: Set[int] = set()
        self.functions: Set[Tuple[str, str]] = set()  # that have a training loop, with their files
        self.left_in_a_loader = 0  # the batches that the one last skipped through still has

    @property
    def are_past_training(self) -> bool:
        """Say whether every loop that trains has ended, or has trained in its last turn."""
        return self.ledger.steps_run > 0 and all(each.is_done_training for each in self.running)

    def over(self, site: int, iterable: Any, is_while: bool = False) -> Any:
        if self.ledger.is_in_a_model or self.idle[site] > MOST_IDLE or not identity.is_the_loop():
            return iterable
        return Loop(self, site, iterable, is_while).items()


class Loop:
    def __init__(self, loops: Loops, site: int, iterable: Any, is_while: bool) -> None:
        self._loops, self._ledger, self._site = loops, loops.ledger, site
        self._iterable, self._is_while = iterable, is_while
        self._turn, self._length = 0, None  # type: int, Optional[int]
        self._first = self._start = self._mark()
        self._periods: List[Period] = []
        self._trains, self._owed = False, FIRST_EVALUATIONS

    @property
    def is_done_training(self) -> bool:
        steps = self._ledger.tally[STEPS]
        if steps == self._first.tally.get(STEPS, 0):
            return True
        is_last = self._turn + 1 == (self._length or length(self._iterable))
        return is_last and steps > self._start.tally.get(STEPS, 0)

    def items(self) -> Iterator[Any]:
        ledger, iterator = self._ledger, iter(self._iterable)
        turn, activity = 0, ledger.activity
        self._loops.running.append(self)
        try:
            while True:
                for item in iterator:
                    yield item
                    turn += 1
                    if ledger.activity != activity:
                        break
                else:
                    return
                item, self._turn = None, turn  # the job's own reference decides when it is freed
                with ledger.ours():
                    iterator = self._after_a_turn(iterator)
                turn, activity = self._turn, ledger.activity
        finally:
            self._end()

    def _end(self) -> None:
        loops, ledger, whole = self._loops, self._ledger, Period(self._first, self._mark())
        loops.running.remove(self)
        if whole.added(STEPS) > 1:
            ledger.follows_a_loop = True
            if all(each.added(STEPS) <= 1 for each in self._periods):
                ledger.counts["epochs"] += 1
        elif not whole.added(STEPS) and self._periods:
            stretch = Stretch(VALIDATION, self._first.time, whole.end.time, stacks.caller())
            ledger.stretches.append(stretch._replace(is_apart=whole.added(FED) > 0))
        elif not whole.added(STEPS):
            loops.idle[self._site] += 1

    def _mark(self) -> Mark:
        readings = len(self._loops.comparisons.readings)
        return Mark(self._turn, self._ledger.clock(), dict(self._ledger.tally), readings)

    def _after_a_turn(self, iterator: Any) -> Any:
        """Return the iterator to go on with."""
        period, asked = Period(self._start, self._mark()), self._loops.asked
        if period.added(STEPS) and not self._trains:
            self._trains, self._periods = True, []
            self._owed = asked.turns if period.added(STEPS) == 1 else FIRST_EPOCHS
            where = stacks.caller()
            self._loops.functions.add(where[::2] if where else ("", ""))
        evaluates = period.added(EVALUATIONS) and not period.added(BACKWARD_PASSES)
        if not (period.added(STEPS) if self._trains else evaluates and self._ledger.steps_run):
            return iterator
        self._periods.append(period)
        self._start, self._owed = period.end, self._owed - 1
        if self._owed > 0 or not (self._trains or asked.cuts_evaluations):
            return iterator
        periods = self._periods_to_skip(period)
        if periods:
            iterator = self._skip(iterator, periods, period.turns)
            self._start = self._mark()
        return iterator

    def _periods_to_skip(self, latest: Period) -> float:
        loops, number = self._loops, self._ledger.number
        turns = [
            (p.end.turn / latest.turns, p.start.readings, p.end.readings) for p in self._periods
        ]
        has_room = self._trains and self._ledger.steps_run < MOST_STEPS_FOR_BRANCHES
        self._ledger.has_seen_every_turn &= has_room or not self._trains
        # A `while` loop's flip comes before a turn's step, so the turn before is its last.
        branch = loops.comparisons.turns_to_a_flip(turns, has_room) - 1 - self._is_while
        if self._length is None and not self._is_while:
            self._length = length(self._iterable)
        last = math.inf
        if self._length is not None and self._length >= self._turn:
            last = max(0, (self._length - self._turn - 1) // latest.turns)
        if self._trains:
            stop = next((each for each in loops.asked.route if each > number), None)
            last = min(last, (stop - number - 1) // latest.added(STEPS)) if stop else last
            branch = loops.team.least(branch)  # one rank alone may have such a branch
        if branch <= last and branch < math.inf:
            # One more lets a step be timed twice after it, as its cost may fall in the next.
            self._owed = TURNS_AT_A_BRANCH + self._is_while + (latest.added(STEPS) == 1)
        return max(0, min(branch, last)) // 1 if min(branch, last) < math.inf else math.inf

    def _skip(self, iterator: Any, periods: float, size: int) -> Any:
        loops, ledger, wanted = self._loops, self._ledger, periods * size
        if wanted < math.inf and self._is_while:
            skipped = int(wanted)
        elif isinstance(self._iterable, range) and not self._is_while:
            skipped = int(wanted)
            iterator = iter(self._iterable[self._turn + skipped :])
        else:
            loops.left_in_a_loader = 0
            skipped, ahead = self._take(iterator, wanted)
            if ahead is None:  # the loop ends here, and its other turns are only counted
                left = self._length - self._turn if self._length else 0
                skipped = max(left, loops.left_in_a_loader and skipped + loops.left_in_a_loader)
                ledger.is_endless |= self._trains and not skipped
                ledger.has_seen_every_turn &= not self._trains or wanted >= skipped - size > 0
                loops.endless.add(self._site)
            elif skipped < wanted:
                self._length = self._turn + skipped + len(ahead)
            iterator = iter(()) if ahead is None else itertools.chain(ahead, iterator)
        self._turn += skipped
        self._count(skipped / size)
        return iterator

    def _take(self, iterator: Any, wanted: float) -> Tuple[int, Optional[Sequence[Any]]]:
        """Drop that many items, or all but the last. Return how many, and any that was read on.

        That is None if there were too many.
        """
        loops, is_alone = self._loops, self._loops.team.size == 1
        most = MOST_SKIPPED if is_alone else MOST_SKIPPED_BY_RANKS
        if self._is_while or most < wanted < math.inf:
            return 0, None
        # Ranks must agree, and a step that another version has reached must be reached.
        is_timed = is_alone and not (loops.asked.route and wanted < math.inf)
        seconds = SKIPPING_SECONDS / 10 if self._site in loops.endless else SKIPPING_SECONDS
        taken, deadline = 0, time.monotonic() + seconds
        latest: List[Any] = []
        self._ledger.is_skipping = True
        try:
            while taken < wanted:
                asked = int(min(wanted - taken, 1 + min(taken // 4, 2000)))
                chunk = collections.deque(enumerate(itertools.islice(iterator, asked), 1), 1)
                count, latest = (chunk[0][0], [chunk[0][1]]) if chunk else (0, latest)
                taken += count
                if count < asked:
                    return taken - len(latest), latest
                if taken > most or (is_timed and time.monotonic() > deadline):
                    return taken, None
        finally:
            self._ledger.is_skipping = False
        return taken, []

    def _count(self, periods: float) -> None:
        """The latest turns stand for the skipped ones. Of two, the lesser had no rare branch."""
        ledger, latest = self._ledger, self._periods[-1]
        typical = self._periods[1:][-2:] if latest.added(STEPS) <= 1 else [latest]
        typical = typical or [latest]
        amounts = {key: periods * min(p.added(key) for p in typical) for key in latest.end.tally}
        amounts[STEPS] = math.floor(amounts.get(STEPS, 0))
        if self._trains:  # evaluations are compared where they were seen
            amounts.update({ROWS: 0, NUMBERS: 0})
        ledger.cut_evaluations |= periods > 0 and not self._trains
        ledger.move(amounts)
        ledger.repeats += [
            Repeat(p.start.time, p.end.time, periods / len(typical), p.added(STEPS) == 1)
            for p in typical
        ]
