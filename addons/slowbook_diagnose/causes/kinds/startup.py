"""The time before the first step is a large share of the whole run."""

from slowbook.quantities import seconds
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.inside.timeline import IMPORTING, LineTime
from slowbook_diagnose.profile.measurements import Measurements, busiest
from slowbook_diagnose.training.inside.outline import STARTUP

LEAST_SECONDS = 3.0  # nobody waits for less, however short the run


@Rule(STARTUP, least_share=0.2)
def startup(measured: Measurements) -> Found | None:
    """Find the user's own work before the first step, if it is much of the whole run."""
    moments, whole = measured.recording.rest.moments, measured.whole_run
    sampled = sum(m.seconds for m in moments if m.place.phase in (STARTUP, IMPORTING))
    if not (whole and sampled):
        return None
    # Importing libraries is left out: every job pays it, and no line of the user's can help.
    lines = [
        LineTime(STARTUP, place.location, timeline * whole[STARTUP] / sampled, place.within)
        for _, timeline, _, place, _ in moments
        if place.phase == STARTUP and place.location
    ]
    in_lines, where = sum(line.seconds for line in lines), busiest(lines)
    if in_lines < LEAST_SECONDS:
        return None
    at_that_line = sum(line.seconds for line in lines if line.location == where)
    share = in_lines / sum(whole.values())
    return Found(
        share,
        where,
        "work before the first step",
        f"The first step ends after {seconds(whole[STARTUP])}, of which that line takes "
        f"{seconds(at_that_line)}, and importing libraries {seconds(whole[STARTUP] - in_lines)}.",
        sentence=f"work before the first step takes {share:.0%} of the whole run",
        part_of_run=1.0,
    )
