"""Break down a job's total time, from a full run, a dry run or a run of its first steps."""

import ast
import statistics
from collections import defaultdict

from slowbook.quantities import rough
from slowbook_diagnose.training import coverage
from slowbook_diagnose.training.inside.outline import (
    BETWEEN_EPOCHS,
    CHECKPOINT,
    END,
    STARTUP,
    STEPS,
    VALIDATION,
    Outline,
    Part,
)
from slowbook_diagnose.training.inside.records import FULL_RUN, TrainingRun

NAMES = {
    STARTUP: "start-up",
    STEPS: "steps",
    BETWEEN_EPOCHS: "between epochs",
    VALIDATION: "validation",
    CHECKPOINT: "checkpoints",
    END: "the end",
}
Seconds = dict[str, float]  # by the kind of part


def has_known_length(run: TrainingRun) -> bool:
    """Say whether a run shows how long the whole job is.

    A dry run shows the number of epochs, unless a limit on steps would end them sooner.
    """
    if not run.reached_end or run.kind == FULL_RUN:
        return run.reached_end
    if any(use.fetch_changes for use in run.loaders):
        return False  # it may fill a cache, so that later epochs cost less than the steps seen
    missed = coverage.not_run(coverage.pieces(run.coverage))
    if any(piece.kind is ast.Break for piece in missed):
        return False
    return bool(run.shortening.planned) or not run.shortening.is_mid_epoch


def outline_of(run: TrainingRun, is_length_known: bool | None = None) -> Outline | None:
    """Break down a job's total time into start-up, validation, checkpoints and so on.

    Each epoch of a dry run is counted at its full length. Return None if the run has fewer than two
    steps, or if the number of skipped steps is unknown.
    """
    times, planned, is_full = run.times, run.shortening.planned, run.kind == FULL_RUN
    if len(times) < 2 or run.shortening.skipped_steps is None:
        return None
    steps = planned.get("steps") or len(times) + run.shortening.skipped_steps
    ordinary, later = _ordinary_steps(run), range(1, len(times))
    # The steps that a dry run skipped are estimated from the typical steps that it ran.
    weights = dict.fromkeys(later, 1.0)
    weights |= dict.fromkeys(ordinary, 1 + (steps - len(times)) / len(ordinary))
    plain = [step.seconds - step.validation - step.checkpoint for step in times]
    usual = statistics.median(plain[n] for n in ordinary)
    spent = {
        VALIDATION: {n: times[n].validation + times[n].skipped for n in later},
        CHECKPOINT: {n: times[n].checkpoint for n in later},
        BETWEEN_EPOCHS: {n: max(0.0, plain[n] - usual) for n in later if times[n].is_new_epoch},
    }
    parts = [Part(STARTUP, times[0].seconds, 1, 0, True)]
    for kind, by_step in spent.items():
        if seen := [n for n, seconds in by_step.items() if seconds > 0]:
            count = sum(weights[n] for n in seen)
            mean = sum(weights[n] * by_step[n] for n in seen) / count
            # A trainer states its counts. Its last validation is part of the end.
            count = max(1, planned[f"{kind}s"] - 1) if f"{kind}s" in planned else count
            is_apart = is_full or kind != BETWEEN_EPOCHS
            parts.append(Part(kind, mean * count, count, seen[0], is_apart))
    if is_full:
        step_seconds = sum(plain[1:]) - sum(spent[BETWEEN_EPOCHS].values())
        parts.append(Part(STEPS, step_seconds, steps, 1, True))
    if run.reached_end:
        parts.append(Part(END, run.end_seconds, 1, round(steps), True))
    is_length_known = has_known_length(run) if is_length_known is None else is_length_known
    return Outline(round(steps), parts, not is_length_known)


def seconds_after_first_step(dry_run: TrainingRun) -> float | None:
    """Estimate from a dry run how many seconds the full job takes after its first step.

    Return None if the dry run does not show the job's length.
    """
    outline = outline_of(dry_run)
    if outline is None or outline.is_endless:
        return None
    step = statistics.median(dry_run.times[n].seconds for n in _ordinary_steps(dry_run))
    parts = estimated(outline, step, 0)
    return sum(parts.values()) - parts[STARTUP]


def _ordinary_steps(run: TrainingRun) -> list[int]:
    """Return the indices of a run's typical steps: all but the first two of each epoch.

    If there are no such steps, return every step but the run's first.
    """
    starts = {0, *(n for n, step in enumerate(run.times) if step.is_new_epoch)}
    later = list(range(1, run.steps))
    return [n for n in later if not starts & {n, n - 1}] or later


def is_timed(outline: Outline, part: Part, reached: int) -> bool:
    """Say whether a step time measured up to step `reached` already includes a recurring cost.

    `part` is that cost, such as validation. It must have occurred at about its true rate.
    """
    return not part.is_apart and max(part.first_step, outline.steps / part.times) <= reached


def estimated(outline: Outline, step_seconds: float, reached: int) -> Seconds:
    """Estimate a whole job's seconds in start-up, steps, validation, checkpoints and so on.

    `step_seconds` is the time of a step, measured up to step `reached`.
    """
    part_seconds: Seconds = defaultdict(float, dict.fromkeys(NAMES, 0.0))
    for part in outline.parts:
        happens_once = part.kind in (STARTUP, END)
        if not (is_timed(outline, part, reached) or (outline.is_endless and happens_once)):
            part_seconds[part.kind] += part.seconds
    part_seconds[STEPS] = part_seconds[STEPS] or outline.steps * step_seconds
    return dict(part_seconds)


def in_words(outline: Outline, parts: Seconds) -> str:
    """Describe a job's total time and its breakdown (start-up, steps and so on) for the user."""
    total = sum(parts.values())
    names = NAMES | {STEPS: f"{outline.steps:,} steps"}
    if outline.is_endless:
        shares = [f"{NAMES[k]} {s / total:.0%}" for k, s in parts.items() if s >= total / 100]
        while_running = f" While it runs: {', '.join(shares)}." if shares[1:] else ""
        return f"Its length is not known.{while_running}"
    listed = [f"{names[k]} {rough(s)}" for k, s in parts.items() if s >= total / 100 or k == STEPS]
    return f"About {rough(total)}: {', '.join(listed)}."
