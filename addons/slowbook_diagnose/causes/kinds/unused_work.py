"""A result, or most of it, never reaches the loss or the output."""

from collections import defaultdict
from collections.abc import Callable

from slowbook.records.location import Location
from slowbook_diagnose.causes.cause import Found, Rule, largest
from slowbook_diagnose.profile.inside.timeline import Operation
from slowbook_diagnose.profile.measurements import Measurements

MOST_ROWS = 0.5  # the share of a layer's output rows that must have no gradient


@Rule("unused_work", phases=("forward", "backward"))
def unused_work(measured: Measurements) -> Found | None:
    """Find the largest computation whose result is not used."""
    return largest(_attention_weights(measured), _unread(measured), _without_gradient(measured))


def _attention_weights(measured: Measurements) -> Found | None:
    """Find attention weights that are computed and then dropped."""
    ratio, lines = measured.evidence.unweighed_ratio, measured.evidence.calls.weighing_lines
    if ratio is None or not lines:
        return None
    return Found(
        measured.share(measured.step * (1 - ratio)),
        max(lines, key=measured.breakdown.own_share),
        "making attention weights that are dropped",
        f"With need_weights=False, a step took {ratio:.2f}× the time.",
    )


def _unread(measured: Measurements) -> Found | None:
    """Find time in the forward pass that is spent computing tensors that nothing reads."""
    share, where = _by_line(measured, lambda operation: operation.unread_seconds)
    return Found(
        share,
        where,
        "computing results that nothing reads",
        "In the steps that were followed, they were freed before any call of torch had passed "
        "them on to the loss, or taken a value out of them.",
    )


def _without_gradient(measured: Measurements) -> Found | None:
    """Find a layer most of whose output rows get a gradient of zero."""

    def seconds(operation: Operation) -> float:
        """Return an operation's time on rows with no gradient, if those are most of its rows."""
        is_most = operation.ungraded_seconds >= MOST_ROWS * operation.arithmetic_seconds
        return operation.ungraded_seconds if is_most else 0.0

    share, where = _by_line(measured, seconds)
    return Found(
        share,
        where,
        "computing rows that get no gradient",
        "In each step that was followed, most rows of that layer's output had a gradient of 0.",
    )


def _by_line(
    measured: Measurements, seconds: Callable[[Operation], float]
) -> tuple[float, Location | None]:
    """Return the share of a step that the forward pass wastes, and the line that wastes most.

    `seconds` gives an operation's wasted time. Outside the model, such work counts as
    `bookkeeping`.
    """
    breakdown, lines = measured.breakdown, defaultdict[Location | None, float](float)
    for operation in () if measured.recording.on_gpu else breakdown.operations:
        if operation.place.phase == "forward":
            lines[operation.place.location] += seconds(operation)
    shares = {at: min(measured.share(s), breakdown.own_share(at)) for at, s in lines.items()}
    return sum(shares.values()), max(shares, key=shares.__getitem__, default=None)
