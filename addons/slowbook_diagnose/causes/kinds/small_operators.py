"""So many calls are made on small tensors that Python and dispatch outweigh the arithmetic."""

import collections

from slowbook.records.location import Location
from slowbook_diagnose.causes.cause import Found, Rule, traced_cause
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.breakdown import MODEL
from slowbook_diagnose.profile.measurements import Measurements

MOST_CALL_SECONDS = 100e-6  # for one small call, with its Python and its backward pass


# Below that share, the arithmetic outweighs the calls.
@Rule(
    "small_operators",
    least_share=0.35,
    is_general=True,
    phases=MODEL,
    see_also=("operator_rewrites",),
)
def small_operators(measured: Measurements) -> Found | None:
    """Find the overhead of calling many operators on small tensors."""
    breakdown = measured.breakdown
    if breakdown.traced:
        return traced_cause(measured, "small_operators")
    calls: dict[Location | None, float] = collections.defaultdict(float)
    arithmetic: dict[Location | None, float] = collections.defaultdict(float)
    for operation in breakdown.operations:
        if operation.place.phase in MODEL:
            calls[operation.place.location] += operation.small_calls
            arithmetic[operation.place.location] += operation.arithmetic_seconds / measured.whole
    shares = breakdown.shares_by(lambda place: place.location, *MODEL)
    # A line with no small calls may be slow for any other reason.
    most = {line: measured.share(calls[line] * MOST_CALL_SECONDS) for line in shares if calls[line]}
    overhead = {line: min(shares[line] - arithmetic[line], most[line]) for line in most}
    if not overhead or sum(calls.values()) < thresholds.FEWEST_SMALL_CALLS:
        return None
    # The optimizer's time has a cause of its own, so its line is named only as a last resort.
    optimizer_shares = breakdown.shares_by(lambda place: place.location, "optimizer")
    other_lines = [line for line in overhead if optimizer_shares.get(line, 0) < shares[line] / 2]
    where = max(other_lines or overhead, key=overhead.__getitem__)
    share = sum(max(0.0, part) for part in overhead.values())
    return Found(
        share,
        where,
        "calling operators on small tensors",
        f"A step makes {sum(calls.values()):,.0f} such calls, {calls[where]:,.0f} of them from "
        f"that line. Arithmetic on large tensors takes {breakdown.arithmetic_share(*MODEL):.0%} "
        f"of the time.{breakdown.within(where, *MODEL)}",
    )
