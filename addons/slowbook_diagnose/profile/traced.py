"""Combine a profiler trace, which names functions, with stack samples, which name lines."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath

from slowbook_diagnose.profile.inside.timeline import APART, IN_BACKWARD, Place, Timeline
from slowbook_diagnose.traces.inside.traced import IDLE, Charge, TraceSummary

Weights = dict[Place, float]
_SLOWED = ("small_operators", "host_work")  # the profiler slows these far more than waiting


def joined(
    traced: TraceSummary, timeline: Timeline, step_seconds: float
) -> tuple[TraceSummary, Weights]:
    """Assign a profiler trace's time to source lines, scaled to the unprofiled step time.

    Return the updated trace, and its seconds by phase, line and library function.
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
    """Yield a profiler trace's time entries, scaled to add up to the unprofiled step time.

    GPU kernels take as long with a profiler as without, so the idle time absorbs the difference.
    """
    charges = [charge for charge in traced.charges if charge.phase not in APART]
    groups = [  # the most reliable times first
        [c for c in charges if c.part != IDLE and c.cause not in _SLOWED],
        [c for c in charges if (c.part == IDLE) != (c.cause in _SLOWED)],
        [c for c in charges if c.part == IDLE and c.cause in _SLOWED],
    ]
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
        """Return the source lines among which to divide a trace entry's time, with weights.

        They are the lines that call the entry's operator, or else those sampled in the entry's
        phase.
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
    """Keep only the weights of source lines in the function that a trace entry names."""
    at = charge.location
    named = at and (PurePath(at.path).name, at.function)
    return {
        place: weight
        for place, weight in weights.items()
        if place.location and (PurePath(place.location.path).name, place.location.function) == named
    }
