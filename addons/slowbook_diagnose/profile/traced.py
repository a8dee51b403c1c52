"""Join a live job's trace, which has the function, to its samples, which have the line."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath

from slowbook_diagnose.profile.inside.timeline import APART, IN_BACKWARD, Place, Timeline
from slowbook_diagnose.traces.inside.traced import IDLE, Charge, TraceSummary

Weights = dict[Place, float]
_SLOWED = ("small_operators", "host_work")  # by the profiler, far more than waiting is


def joined(
    traced: TraceSummary, timeline: Timeline, step_seconds: float
) -> tuple[TraceSummary, Weights]:
    """Assign a trace's time to running lines, at the job's unprofiled pace.

    Also return it by place.
    """
    lines, charges, seconds = _LineFinder(timeline), [], defaultdict[Place, float](float)
    for charge in _at_its_own_pace(traced, step_seconds):
        weights = lines.of(charge)
        for place, weight in weights.items():
            part = charge.seconds * weight / sum(weights.values())
            charges.append(
                charge._replace(location=place.location, phase=place.phase, seconds=part)
            )
            seconds[place] += part
    return traced._replace(charges=charges), seconds


def _at_its_own_pace(traced: TraceSummary, step_seconds: float) -> Iterator[Charge]:
    """Scale a trace's charges to the unprofiled step time.

    Kernels take as long with a profiler as without, so the idle time absorbs the difference.
    """
    charges = [charge for charge in traced.charges if charge.phase not in APART]
    groups: list[list[Charge]] = [[], [], []]  # in the order in which they are believed
    for charge in charges:
        doubts = [charge.part == IDLE, charge.cause in _SLOWED].count(True)
        groups[doubts].append(charge)
    left = step_seconds
    last = max((n for n, group in enumerate(groups) if group), default=0)
    for place, group in enumerate(groups):
        total = sum(charge.seconds for charge in group)
        given = left if place == last else min(total, left)
        yield from (
            charge._replace(seconds=charge.seconds * given / total) for charge in group if given
        )
        left -= given


class _LineFinder:
    def __init__(self, timeline: Timeline) -> None:
        self._sampled: Weights = defaultdict(float)
        for moment in timeline.moments:
            self._sampled[moment.place] += moment.seconds
        self._calls: dict[str, Weights] = defaultdict(lambda: defaultdict(float))
        for operation in timeline.operations:
            self._calls[operation.name][operation.place] += operation.calls

    def of(self, charge: Charge) -> Weights:
        """Return the lines to charge, with weights: those that call the operator, or else its
        phase's.
        """
        phase = "forward" if charge.phase == "backward" else charge.phase
        calling = self._calls.get(charge.operator.removeprefix("aten::").strip("_"), {})
        sampled = {p: s for p, s in self._sampled.items() if p.phase == charge.phase}
        in_its_phase = {p: n for p, n in calling.items() if p.phase == phase}
        for weights in (
            _in_its_function(in_its_phase, charge),
            _in_its_function(calling, charge),
            _in_its_function(sampled, charge),
            sampled,
        ):
            if charge.phase != "data" or weights is sampled or not sampled:
                if weights and charge.phase in ("backward", "communication"):
                    return {
                        p._replace(
                            phase=charge.phase, within=p.within if p.within != IN_BACKWARD else ""
                        ): w
                        for p, w in weights.items()
                    }
                if weights:
                    return weights
        return {Place(charge.phase, None, "", None): 1.0}


def _in_its_function(weights: Weights, charge: Charge) -> Weights:
    """Keep only the places in the function that the trace names for this charge."""
    at = charge.location
    named = at and (PurePath(at.path).name, at.function)
    return {
        place: weight
        for place, weight in weights.items()
        if place.location and (PurePath(place.location.path).name, place.location.function) == named
    }
