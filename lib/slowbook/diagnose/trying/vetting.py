"""Drop the fixes that the job's rehearsal shows to be unsafe, and clear the others of risk."""

from slowbook.diagnose.fixes.candidate import Candidate
from slowbook.records.rehearsal import FAILED, Rehearsal


def vetted(
    fixes: list[Candidate], rehearsal: Rehearsal
) -> tuple[list[Candidate], list[tuple[Candidate, str]]]:
    """Return those to try, with any risk that is left; and why each of the others is unsafe."""
    kept, unsafe = [], []
    for fix in fixes:
        reasons = [why for each in fix.relies_on for why in each.broken_by(rehearsal)]
        if reasons:
            unsafe.append((fix, reasons[0]))
        else:
            kept.append(fix._replace(risk=_risk(fix, rehearsal)))
    return kept, unsafe


def _risk(fix: Candidate, rehearsal: Rehearsal) -> str:
    risks = "; or ".join(each.risk for each in fix.relies_on)
    if risks and not rehearsal.is_whole:
        why = (
            f"with its loops cut short it fails, with {rehearsal.why}"
            if rehearsal.ending == FAILED
            else rehearsal.why
        )
        return f"{risks}. That was not checked to the job's end, as {why}"
    for each in fix.relies_on:
        if branch := each.rests_on(rehearsal):
            return f"{each.risk}. That rests on the branch at {branch.where}, which was not reached"
    return ""
