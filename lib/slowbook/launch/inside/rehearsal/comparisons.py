"""Watch the job's comparisons, to tell in which later turn of a loop one comes out otherwise."""

import math
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from .calls import OPERATORS

MOST_WATCHED = 2000  # times for one site. One that comes more often is not about the step's number
LONGEST_CYCLE, MOST_MILESTONES = 1000000, 100


class Reading(NamedTuple):
    """A comparison of a whole number, which may turn out to be a counter, with a bound."""

    site: int
    left: Any
    right: Any


class Comparison:
    def __init__(self, how: str) -> None:
        self.how, self.count = how, 0
        self.modulus = 0  # of a remainder on its left
        self.outcome = False  # the latest
        self.outcomes: Set[bool] = set()  # but for the first, as step 0 is a multiple of anything
        self.varies = self.is_a_counter = False
        self.latest: Any = None
        self._stride = 0

    @property
    def is_rare_now(self) -> bool:
        return self.modulus > 1 and (self.how, self.outcome) in (("Eq", True), ("NotEq", False))

    @property
    def rare_share(self) -> float:
        return math.gcd(self._stride or 1, self.modulus) / self.modulus

    def note(self, left: Any, right: Any, outcome: Any) -> None:
        if self.count and type(outcome) is bool:
            self.outcomes.add(outcome)
        self.varies |= hasattr(type(outcome), "shape")  # a tensor is not read: a GPU would wait
        operands: List[Any] = [
            each if isinstance(each, (int, float)) else 0 for each in (left, right)
        ]
        if self.count and operands != self.latest:
            self.varies = True
            if self.modulus and type(self.latest[0]) is int:
                self._stride = math.gcd(self._stride, operands[0] - self.latest[0])
        self.latest, self.outcome, self.count = operands, outcome is True, self.count + 1

    def strides_to_a_flip(self, value: int, stride: int, bound: Any, is_swapped: bool) -> float:
        """A remainder is followed to an outcome that it has not had; a threshold, to every flip."""

        def outcome(strides: int) -> bool:
            moved = value + strides * stride
            moved = moved % self.modulus if self.modulus else moved
            return OPERATORS[self.how](*((bound, moved) if is_swapped else (moved, bound)))

        if self.modulus:
            cycle = range(1, min(self.modulus, LONGEST_CYCLE) + 1) if len(self.outcomes) < 2 else ()
            return next((n for n in cycle if outcome(n) not in self.outcomes), math.inf)
        points = [bound] if isinstance(bound, (int, float)) else bound
        near = [
            math.floor((p - value) / stride) + n for p in points if math.isfinite(p) for n in (0, 1)
        ]
        return min((n for n in [1, *near] if n > 0 and outcome(n) != outcome(0)), default=math.inf)


class Comparisons:
    def __init__(self) -> None:
        self.by_site: Dict[int, Comparison] = {}
        self.readings: List[Reading] = []
        self.muted: Set[int] = set()
        self._remainder: Tuple[Optional[int], Any, Any] = (None, 0, 0)

    def note_remainder(self, site: int, value: Any, modulus: Any) -> None:
        if type(value) is int and type(modulus) is int and modulus > 0:
            self._remainder = site, value, modulus

    def note(self, site: int, how: str, left: Any, right: Any, outcome: Any) -> Comparison:
        comparison = self.by_site.get(site) or self.by_site.setdefault(site, Comparison(how))
        comparison.modulus = 0
        if self._remainder[0] == site:
            (_, left, comparison.modulus), self._remainder = self._remainder, (None, 0, 0)
        comparison.note(left, right, outcome)
        if comparison.count > MOST_WATCHED:
            self.muted.add(site)
        if isinstance(right, (list, tuple, set, frozenset)) and len(right) <= MOST_MILESTONES:
            if type(left) is int and all(type(each) is int for each in right):
                self.readings.append(Reading(site, left, sorted(right)))
        elif int in (type(left), type(right)) and {type(left), type(right)} <= {int, float}:
            self.readings.append(Reading(site, left, right))
        return comparison

    def unmute(self) -> None:
        for site in self.muted:
            self.by_site[site].count = 1
        self.muted.clear()

    def turns_to_a_flip(
        self, turns: Sequence[Tuple[float, int, int]], with_remainders: bool
    ) -> float:
        """Each of a loop's turns so far has its number, and where its readings start and end."""
        by_site: Dict[int, Dict[float, List[Reading]]] = {}
        for number, start, end in turns:
            for reading in self.readings[start:end]:
                by_site.setdefault(reading.site, {}).setdefault(number, []).append(reading)
        flips = (
            flip - turns[-1][0]
            for site, seen in by_site.items()
            if site not in self.muted and (with_remainders or not self.by_site[site].modulus)
            for flip in self._flips(self.by_site[site], sorted(seen.items())[-3:])
        )
        return min((each for each in flips if each >= 1), default=math.inf)

    def _flips(self, comparison: Comparison, seen: List[Any]) -> Iterator[float]:
        """Yield the turn in which it flips, if one side grows evenly and the other stays."""
        (*_, (number, latest)), firsts = seen, [(n, readings[0]) for n, readings in seen]
        for side, other in ((1, 2), (2, 1)):
            if not all(type(r[side]) is int and r[other] == latest[-1][other] for _, r in firsts):
                continue
            slopes = {(b[side] - a[side]) / (m - n) for (n, a), (m, b) in zip(firsts, firsts[1:])}
            if len(slopes) != 1 or not round(min(slopes)) or (side == 2 and comparison.modulus):
                continue
            slope, value = round(min(slopes)), latest[-1][side]
            comparison.is_a_counter = True
            # An epoch passes through every value of a counter of steps.
            stride = slope if value == latest[0][side] else slope // abs(slope)
            strides = comparison.strides_to_a_flip(value, stride, latest[-1][other], side == 2)
            if strides < math.inf:
                yield number + math.ceil(strides * stride / slope)
