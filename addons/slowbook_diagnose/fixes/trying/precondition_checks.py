"""Check each fix's preconditions against the job's own run, before the fix is tried."""

from slowbook_diagnose.fixes.proposal import Proposal
from slowbook_diagnose.training import coverage, verdicts
from slowbook_diagnose.training.inside.records import FULL_RUN, TrainingRun


def check_preconditions(
    fixes: list[Proposal], run: TrainingRun
) -> tuple[list[Proposal], list[tuple[Proposal, str]]]:
    """Split fixes into those to try and those that are unsafe, by checking their preconditions.

    A fix whose preconditions could not be checked against `run` is kept, with a `risk`. Each unsafe
    fix is paired with the reason.
    """
    kept, unsafe = [], []
    not_run = coverage.not_run(coverage.pieces(run.coverage))
    for fix in fixes:
        reasons = [
            precondition.broken_by(use)
            for precondition in fix.preconditions
            for use in precondition.loaders(run)
        ]
        if any(reasons):
            unsafe.append((fix, next(filter(None, reasons))))
        else:
            kept.append(fix._replace(risk=fix.risk or _risk(fix, run, not_run)))
    return kept, unsafe


def unchecked(risks: list[str], because: str) -> str:
    """Return a warning that lists how a fix could change the job, and why that was not checked."""
    return (
        f"It could change the job {'; or '.join(risks)}. That was not checked, because {because}."
    )


def _risk(fix: Proposal, run: TrainingRun, not_run: list[coverage.Piece]) -> str:
    """Return why a fix's preconditions could not be checked, or an empty string."""
    if fix.preconditions and not run.reached_end:
        ended = f"the job's end was not reached in {verdicts.covered(run)}"
        risks = [precondition.risk for precondition in fix.preconditions]
        return unchecked(risks, f"{ended}: {verdicts.why_it_ended(run)}")
    for precondition in fix.preconditions:
        if pieces := [piece for piece in not_run if precondition.could_be_broken_by(piece, run)]:
            return unchecked(
                [precondition.risk], f"the code at {coverage.in_words(pieces)} did not run"
            )
        changed = [
            use.changed_by_the_job for use in precondition.loaders(run) if use.changed_by_the_job
        ]
        if changed and run.kind != FULL_RUN:
            risk = f"if the job changes {changed[0]} within an epoch, which workers would not see"
            return unchecked([risk], "a dry run has only the first steps of each epoch")
    return ""
