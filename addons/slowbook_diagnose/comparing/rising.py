"""Find the lines whose cost rises as a job goes on, so that its first steps understate it."""

import numpy as np

from slowbook_diagnose.training.inside.records import TrainingRun

RISING_RATIO = 1.5
# Shares of a step. A steady rise keeps growing, so its threshold is below that of a late cost.
LEAST_STEADY_RISE, LEAST_LATER_COST = 0.001, 0.01


def rising_lines(run: TrainingRun, timed_steps: int) -> list[str]:
    """Return the source lines, as "path:line", whose share of a step's time rises during a run.

    Shares are compared instead of seconds, because drift in the machine's speed leaves them alone.
    """
    steps = np.array(
        [
            n
            for n, step in enumerate(run.times)
            if n and not (step.is_new_epoch or step.validation or step.checkpoint)
        ]
    )
    if len(steps) < 6:
        return []
    totals, is_later = np.array([run.times[n].seconds for n in steps]), steps >= timed_steps
    rising = []
    for line, by_step in run.line_seconds.items():
        line_seconds = np.array([by_step.get(str(n), 0.0) for n in steps])
        first, _, last = map(np.median, np.array_split(line_seconds / np.maximum(totals, 1e-9), 3))
        rises = _is_larger(first, last, LEAST_STEADY_RISE)
        if is_later.any() and not is_later.all():
            before, after = (
                line_seconds[part].sum() / totals[part].sum() for part in (~is_later, is_later)
            )
            rises |= _is_larger(before, after, LEAST_LATER_COST)
        if rises:
            rising.append(line)
    return rising


def _is_larger(before: float, after: float, least: float) -> bool:
    """Say whether a source line's share of a step's time grew clearly from `before` to `after`.

    It must grow by more than `least`, and by more than half relative to the rest of the step.
    """
    return bool(
        after - before > least and after * (1 - before) > RISING_RATIO * before * (1 - after)
    )
