"""Validation or saving takes a large share of the run, at the rate at which the job does it."""

from slowbook.quantities import every, seconds
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.measurements import Measurements


# Most jobs mean to spend a tenth or so of their time on validation.
@Rule("validation", least_share=0.2, is_general=True, phases=("validation",))
def validation(measured: Measurements) -> Found | None:
    """Find validation that takes a large share of the run, and the line that sets its rate."""
    if not (cause := _pause(measured, "validation", "validation")):
        return None
    # The loop's own statement is the one that says how often.
    where = next(iter(measured.breakdown.shares_by(lambda p: p.loop_line, "validation")), None)
    evidence = cause.evidence
    if cause.where and where and cause.where[:2] != where[:2]:
        evidence += f" Its busiest line is {cause.where}."
    if (rate := measured.rate_of("validation")) and rate.where:
        where, evidence = rate.where, f"{evidence} The job has {rate.name}={rate.value}."
    return cause._replace(where=where, evidence=evidence)


@Rule("checkpoint", least_share=0.1, is_general=True, phases=("checkpoint",))
def checkpoint(measured: Measurements) -> Found | None:
    """Find checkpoints that take a large share of the run."""
    return _pause(measured, "checkpoint", "saving checkpoints")


def _pause(measured: Measurements, phase: str, what: str) -> Found | None:
    """Return validation or checkpoints as a cause of slowness, with their length and period."""
    breakdown = measured.breakdown
    if not (period := breakdown.periods.get(phase)):
        return None
    share, where = breakdown.share(phase), breakdown.hottest(phase)
    text = f"Each takes {seconds(share * measured.whole * period)}, and one comes {every(period)}."
    return Found(share, where, what, text + breakdown.within(where, phase))
