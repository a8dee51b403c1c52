"""Work in the loop besides the data, the model and the update: logging, metrics, copies."""

from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.breakdown import MODEL
from slowbook_diagnose.profile.inside.timeline import BUILDING
from slowbook_diagnose.profile.measurements import Measurements


@Rule("bookkeeping", least_share=0.1, is_general=True, phases=("other",))
def bookkeeping(measured: Measurements) -> Found | None:
    """Find slow statements in the loop that are not data loading, the model or the update."""
    breakdown = measured.breakdown
    by_statement = breakdown.shares_by(lambda place: place.loop_line or place.within, "other")
    heavy = [at for at, share in by_statement.items() if share >= thresholds.LEAST_STATEMENT_SHARE]
    if not heavy:
        return None
    lines = breakdown.shares_by(lambda p: p.loop_line == heavy[0] and p.location, "other")
    where = next(iter(lines), None) or None
    text = breakdown.within(where, "other")
    what = "other work in the loop"
    evidence = "It is not loading data, running the model or updating its weights."
    if breakdown.leading_part(where, "other") == BUILDING:
        what, evidence = "building a model in the loop", "Its layers are made there again."
        text = ""
    elif breakdown.share_of(lambda place: place.location == where and place.phase in MODEL):
        # Within a library, nothing shows which of its work the update needs.
        what = "a library's own work around the model"
        evidence = "It is not the model's own computing. Whether it is needed was not checked."
        if (rate := measured.rate_of("other")) and rate.value < thresholds.USUAL_LOG_STEPS:
            where = rate.where or where
            text = f"{text} The job has {rate.name}={rate.value}."
    called = f" The loop reaches it from {heavy[0]}." if heavy[0] not in (where, *lines) else ""
    share = sum(by_statement[statement] for statement in heavy)
    return Found(share, where, what, f"{evidence}{text}{called}")
