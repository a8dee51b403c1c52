"""Memory is given back and asked for again in every step: page faults, or a GPU's allocator."""

from slowbook_diagnose.causes.cause import Found, Rule, traced_cause
from slowbook_diagnose.profile.measurements import Measurements


@Rule("allocator")
def allocator(measured: Measurements) -> Found | None:
    """Find time that is lost to the GPU's allocator, or to page faults."""
    return traced_cause(measured, "allocator") or page_faults(measured)


def page_faults(measured: Measurements) -> Found | None:
    """Find time in page faults that stop once glibc keeps freed memory."""
    faults = measured.evidence.faults
    if not faults or faults.counts[1] > faults.counts[0] / 2:
        return None
    # The system's time is added up over the threads, which may all have spent it at once.
    saved = (faults.seconds[0] - faults.seconds[1]) / measured.recording.threads
    evidence = (
        f"A step has {faults.counts[0]:,.0f} page faults, and {faults.counts[1]:,.0f} once "
        "glibc keeps the memory that is freed. The share is the system time that this saved."
    )
    where = next((line for line, _ in measured.breakdown.page_faults().most_common(1)), None)
    return Found(
        measured.share(saved),
        where,
        "page faults on memory that was freed and allocated again",
        evidence,
    )
