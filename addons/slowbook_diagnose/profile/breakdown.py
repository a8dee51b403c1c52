"""The time breakdown of a job's steady steps, by phase and by line. Seconds are for one step."""

import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from slowbook.records.location import Location
from slowbook_diagnose.profile.inside.timeline import (
    APART,
    HELD_OUT,
    IN_BACKWARD,
    ROLLOUT,
    Moment,
    Operation,
    Place,
    Timeline,
)
from slowbook_diagnose.profile.traced import joined
from slowbook_diagnose.traces.inside.traced import COMPUTING, TraceSummary

MODEL = ("forward", "backward", "optimizer")
PHASES = ("data", ROLLOUT, *MODEL, *APART, "communication", "other", "unexplained")
SAMPLES_OF_A_LONG_ROLLOUT = 3  # a shorter one may fall between two samples
K = TypeVar("K")


class RarePhase(NamedTuple):
    """The period and cost of validation or checkpoints, as a full or dry run measured them.

    The timed steps may have missed such a rare phase.
    """

    period: float  # in steps
    seconds: dict[Place, float]


class Breakdown:
    """The seconds that a step spends in each phase, source line and library function."""

    def __init__(
        self,
        timeline: Timeline,
        wait: float | None = None,  # the wait for data, with an epoch's start averaged in
        traced: TraceSummary | None = None,
        seen_later: Mapping[str, RarePhase] = {},  # by phase
    ) -> None:
        self.timeline, self.operations = timeline, timeline.operations
        self.periods: dict[str, float] = {}  # of validation and checkpoints, in steps
        self.rollout_steps = 0  # from one long rollout to the next
        self.seconds: dict[Place, float] = defaultdict(float)
        self._add(
            (m for m in timeline.moments if m.place.phase not in (*APART, ROLLOUT)),
            len(timeline.numbers),
        )
        self._add_rollouts()
        for phase in APART:
            self._add_rare(phase, seen_later.get(phase))
        if wait is not None:
            self._rescale(lambda place: place.is_fetch and place.phase == "data", wait)
        self.traced = traced
        if traced:  # the host may wait anywhere for work that it launched elsewhere
            host = [self.seconds.pop(p) for p in list(self.seconds) if p.phase not in APART]
            self.traced, charged = joined(traced, timeline, sum(host))
            self.seconds.update(charged)
        else:
            self._charge_backward()
        for place in [p for p in self.seconds if p.phase == "validation" and p.is_fetch]:
            self.seconds[place._replace(phase=HELD_OUT)] = self.seconds.pop(place)
        self.step_seconds = sum(self.seconds.values())

    def share(self, *phases: str) -> float:
        """Return the share of the step time that is spent in the given phases."""
        return self.share_of(lambda place: place.phase in phases)

    def own_share(self, line: Location | None) -> float:
        """Return a source line's share of the step time, added up over all phases."""
        return self.share_of(lambda place: line and place.location == line)

    def phases_of(self, line: Location | None) -> tuple[str, ...]:
        """Return the phases in which a line takes time, the largest first."""
        return tuple(self.shares_by(lambda place: place.phase if place.location == line else ""))

    def page_faults(self) -> Counter[Location]:
        """Return each line's page faults in the timed steps. Those of backward() have no line."""
        faults = Counter[Location]()
        for moment in self.timeline.moments:
            if moment.place.location and moment.place.within != IN_BACKWARD:
                faults[moment.place.location] += moment.page_faults
        return +faults

    def share_under(self, pattern: str) -> float:
        """Return the share of the sampled time inside functions whose file:name fits a regex."""
        frames = self.timeline.frames
        wanted = {n for n, f in enumerate(frames) if re.search(pattern, f"{f.file}:{f.name}")}
        return sum(share for stack, share in self.timeline.stacks if wanted.intersection(stack))

    def share_of(self, is_wanted: Callable[[Place], object]) -> float:
        """Return the share of the step time at the phases and lines that `is_wanted` accepts."""
        wanted = sum(seconds for place, seconds in self.seconds.items() if is_wanted(place))
        return wanted / self.step_seconds if self.step_seconds else 0.0

    def shares_by(self, key: Callable[[Place], K], *phases: str) -> dict[K, float]:
        """Group the step time by `key`, and return each group's share, largest first.

        If `phases` are given, only their time is grouped. A false key is left out.
        """
        shares: dict[K, float] = defaultdict(float)
        for place, seconds in self.seconds.items():
            if key(place) and seconds and (not phases or place.phase in phases):
                shares[key(place)] += seconds / self.step_seconds
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def hottest(self, *phases: str) -> Location | None:
        """Return the source line that takes most time in the given phases, or in all phases."""
        return next(iter(self.shares_by(lambda place: place.location, *phases)), None)

    def leading_part(self, line: Location | None, *phases: str) -> str:
        """Return the library function or module that takes over a quarter of a line's time."""
        inside = self.shares_by(lambda place: place.location == line and place.within, *phases)
        line_share = self.share_of(lambda place: place.location == line and place.phase in phases)
        name, share = next(iter(inside.items()), ("", 0.0))
        return name if name and share > line_share / 4 else ""

    def within(self, line: Location | None, *phases: str) -> str:
        """Return a sentence on the library function with the largest part of a line's time.

        The string is empty if no function or module takes over a quarter of that time.
        """
        part = self.leading_part(line, *phases)
        return f" The largest part of that line is {part}." if part else ""

    def arithmetic_share(self, *phases: str) -> float:
        """Return the share of the step time that the given phases compute on large tensors."""
        seconds = sum(op.arithmetic_seconds for op in self.operations if op.place.phase in phases)
        if self.traced:
            charges = (charge for charge in self.traced.charges if charge.phase in phases)
            seconds = sum(charge.seconds for charge in charges if charge.part == COMPUTING)
        return min(seconds / self.step_seconds, self.share(*phases)) if self.step_seconds else 0.0

    def operator_share(self, names: tuple[str, ...]) -> float:
        """Return the share of the step time in the named torch functions and their backward."""
        times = (
            operation.arithmetic_seconds for operation in self.operations if operation.name in names
        )
        if self.traced:
            charges = (charge for charge in self.traced.charges if charge.part == COMPUTING)
            times = (c.seconds for c in charges if c.operator.removeprefix("aten::") in names)
        return min(sum(times) / self.step_seconds, self.share(*MODEL)) if self.step_seconds else 0.0

    def _add(self, moments: Iterable[Moment], steps: float) -> None:
        """Add stack samples to the time breakdown, dividing their seconds by `steps`."""
        for moment in moments:
            self.seconds[moment.place] += moment.seconds / steps

    def _add_rollouts(self) -> None:
        """Add the time of reinforcement-learning rollouts to the breakdown, averaged per step.

        Their true rate is used, since the timed steps may hold only a few of them.
        """
        moments = [moment for moment in self.timeline.moments if moment.place.phase == ROLLOUT]
        counts, steps = Counter(moment.step for moment in moments), len(self.timeline.numbers)
        starts = sorted(step for step in counts if counts[step] >= SAMPLES_OF_A_LONG_ROLLOUT)
        if sum(counts[step] for step in starts) > 0.8 * len(moments):
            # The rollout before the first step counts, if the timed steps hold just one more.
            gaps = [later - earlier for earlier, later in itertools.pairwise(starts)] or starts
            self.rollout_steps = statistics.mode(gaps)
            if gaps.count(self.rollout_steps) == len(gaps):
                steps = self.rollout_steps * len(starts)
        self._add(moments, steps)

    def _add_rare(self, phase: str, seen_later: RarePhase | None) -> None:
        """Add the time of validation or checkpoints to the breakdown, averaged per step.

        Their true rate is used, however many the timed steps held.
        """
        numbers = self.timeline.numbers
        moments = [moment for moment in self.timeline.moments if moment.place.phase == phase]
        times = sorted({moment.step for moment in moments})
        if len(times) > 1:
            period = max((times[-1] - times[0]) / (len(times) - 1), len(numbers) / (len(times) + 1))
        elif seen_later:
            self.periods[phase] = seen_later.period
            self.seconds.update(seen_later.seconds)
            return
        else:  # seen once at most: the period is at least the gap on either side
            period = max(times[0], numbers[-1] - times[0], 1) if times else 0
        if moments:
            self.periods[phase] = period
            self._add(moments, period * len(times))

    def _rescale(self, is_wanted: Callable[[Place], bool], total: float) -> None:
        """Scale the breakdown's entries that `is_wanted` accepts, so they add up to `total`."""
        places = [place for place in self.seconds if is_wanted(place)]
        sampled = sum(self.seconds[place] for place in places)
        for place in places:
            self.seconds[place] *= total / sampled

    def _charge_backward(self) -> None:
        """Move the time of `backward()` to the forward lines that made its operations."""
        weights = _backward_weights(self.operations)
        # What is sampled within a hook or an autograd function of the user's stays there.
        callers = [p for p in self.seconds if p.phase == "backward" and p.within == IN_BACKWARD]
        if weights:
            self._spread(sum(self.seconds.pop(place) for place in callers), weights)

    def _spread(self, seconds: float, weights: dict[Place, float]) -> None:
        """Add `seconds` to the time breakdown, divided among entries by their weights."""
        total = sum(weights.values())
        for place, weight in weights.items() if total else ():
            self.seconds[place] += seconds * weight / total


def _backward_weights(operations: list[Operation]) -> dict[Place, float]:
    """Return the backward-pass seconds that each line of the forward pass gives rise to."""
    weights: dict[Place, float] = defaultdict(float)
    for operation in operations:
        if operation.backward_seconds:
            weights[operation.place._replace(phase="backward")] += operation.backward_seconds
    return weights
