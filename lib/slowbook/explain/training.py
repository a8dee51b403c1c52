"""Whether two arms train alike: no further apart than rounding alone carries the first.

docs/fixes.md has the reasons.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slowbook.explain.passes import Checked, compared_samples
from slowbook.records.findings import Check
from slowbook.records.passes import PassResult, Sketch, Training

MARGIN = 4  # times what rounding did
ALWAYS_ALLOWED = 1e-4  # of a value's own size
# Beyond this, rounding would hide a fault as large as a dropped zero_grad.
MOST_NOISE = 0.1
FEWEST_UPDATES = 2  # gradients that pile up show only in the second
SAME_WEIGHTS = 1e-3
_IN_WORDS = {2: "two", 3: "three", 4: "four", 5: "five"}
NOTHING_TO_COMPARE = "it calls no model, and has no loss or update to compare"


class Verdict(NamedTuple):
    same: bool | None  # None if that could not be checked
    why: str
    is_exact: bool = False


def judge(original: Training, changed: Training, nudged: Training | None) -> Verdict:
    """`nudged` is the original with its weights moved by a rounding error."""
    if not any(original):
        return Verdict(None, NOTHING_TO_COMPARE)
    if not np.isfinite(original.losses).all():
        return Verdict(None, "the original's loss is not a finite number")
    what = "losses, gradients and updates" if original.updates else "losses"
    what = "outputs" if original.outputs else what
    if original == changed:
        return Verdict(True, f"the {what} agree exactly", is_exact=True)
    if nudged is None or _layout(nudged) != _layout(original):
        return Verdict(None, "the original does not repeat itself from the same seed")
    if _layout(changed) != _layout(original):
        return Verdict(None, "the two do not have the same weights and updates to compare")
    if not original.updates:
        values = [each.outputs or [each.losses] for each in (original, changed, nudged)]
        if not _apart(values[0], values[2]) <= MOST_NOISE:
            return Verdict(None, "the original does not repeat itself from the same seed")
        if _is_beyond_rounding(*values):
            return Verdict(False, f"the {what} differ by {_percent(values[0], values[1])}")
        return Verdict(True, f"the {what} agree up to rounding")

    steady = 0
    for ours, noisy in zip(original.updates, nudged.updates, strict=True):
        if not _apart(ours.gradients, noisy.gradients) <= MOST_NOISE:
            break
        steady += 1
    if steady and _apart(original.updates[0].weights, changed.updates[0].weights) > SAME_WEIGHTS:
        return Verdict(None, "the two start from different weights")
    if difference := next(_differences(original, changed, nudged, steady), None):
        return Verdict(False, difference)
    if steady < min(FEWEST_UPDATES, len(original.updates)):
        return Verdict(None, "the original's own gradients do not repeat closely enough")
    return Verdict(True, f"the {what} agree up to rounding")


def _differences(
    original: Training, changed: Training, nudged: Training, steady: int
) -> Iterator[str]:
    for number in range(steady):
        ours, theirs, noisy = updates = [t.updates[number] for t in (original, changed, nudged)]
        at = f"in update {number + 1}"
        for own, other in zip(ours.settings, theirs.settings, strict=True):
            for name in (name for name in own if own[name] != other.get(name, own[name])):
                yield f"{at}, the optimizer's {name} is {other[name]}, not {own[name]}"
        noise = _apart(ours.gradients, noisy.gradients)
        if ours.losses == theirs.losses == noisy.losses:
            losses = [[each.losses[: ours.losses]] for each in (original, changed, nudged)]
            # One number can agree by luck, so the gradients' noise has a say too.
            if _is_beyond_rounding(*losses, allowed=noise / 10):
                yield f"{at}, the loss differs by {_percent(losses[0], losses[1])}"
        if _is_beyond_rounding(ours.gradients, theirs.gradients, noisy.gradients):
            yield f"{at}, the gradients differ by {_percent(ours.gradients, theirs.gradients)}"
        # A fault may touch only a weight that is too small to show among the rest.
        negligible = ALWAYS_ALLOWED / 10 * float(np.linalg.norm(ours.gradients))
        for place, one in enumerate(zip(*(each.gradients for each in updates), strict=True)):
            is_apart = _is_beyond_rounding(*([each] for each in one), allowed=MARGIN * noise)
            if is_apart and np.linalg.norm(np.subtract(one[0], one[1])) > negligible:
                yield f"{at}, the gradient of weight {place + 1} differs"
        if _is_beyond_rounding(ours.changes, theirs.changes, noisy.changes):
            yield f"{at}, the step taken differs by {_percent(ours.changes, theirs.changes)}"


def _layout(training: Training) -> object:
    updates = [(len(each.gradients), len(each.settings)) for each in training.updates]
    return updates or (len(training.losses), len(training.outputs))


def _apart(first: Sequence[Sketch], second: Sequence[Sketch]) -> float:
    """Return their distance over their size. It is not a number if either holds one that is not."""
    size = max(np.linalg.norm(first), np.linalg.norm(second))
    return 0.0 if first == second else float(np.linalg.norm(np.subtract(first, second)) / size)


def _is_beyond_rounding(*three: Sequence[Sketch], allowed: float = 0.0) -> bool:
    original, changed, nudged = three
    return not _apart(original, changed) <= (
        MARGIN * _apart(original, nudged) + ALWAYS_ALLOWED + allowed
    )


def _percent(first: Sequence[Sketch], second: Sequence[Sketch]) -> str:
    return f"about {float(f'{100 * _apart(first, second):.2g}'):g}%"


class SameTraining(Checked):
    """Its experiment ran the candidates. The baseline's passes may serve for several of them."""

    baseline: str
    steps_checked: int
    original: PassResult
    nudged: Training | None

    def checks(self) -> list[Check]:
        return [self._check(trial.arm, trial.found) for trial in self.counted()]

    def _check(self, candidate: str, found: PassResult) -> Check:
        nothing = Training([], [], [])
        same, why, is_exact = judge(
            self.original.training or nothing, found.training or nothing, self.nudged
        )
        if same:
            steps = min(self.steps_checked, self.experiment.most_steps or self.steps_checked)
            why = f"the same over the first {_IN_WORDS.get(steps, steps)} steps: {why}"
        samples, order = compared_samples(self.original.samples, found.samples)
        changes = "nothing" if is_exact else "rounding"
        if samples is False:
            why = "its loader skips or repeats samples"
        elif samples and not (order and _begin_alike(self.original, found)):
            changes = "sample order"
        return Check(
            baseline=self.baseline,
            candidate=candidate,
            same_samples=samples,
            same_outputs=same,
            same_order=order if samples else None,
            changes="behaviour" if False in (same, samples) else changes if same else None,
            why=why,
        )

    def lines(self) -> list[str]:
        return [in_words(check) for check in self.checks()]


def in_words(check: Check) -> str:
    opening = f"“{check['candidate']}”"
    if check["changes"] == "behaviour":
        return f"{opening} does NOT train like “{check['baseline']}”: {check['why']}."
    if check["changes"] is None:
        return f"The training of {opening} could not be checked: {check['why']}."
    order = ", with its samples drawn in another order" * (check["changes"] == "sample order")
    return f"{opening} is {check['why']}{order}. Later steps were not checked."


def _begin_alike(first: PassResult, second: PassResult) -> bool:
    """Random augmentation draws other numbers in a worker."""
    ours, theirs = (each.samples.content if each.samples else [] for each in (first, second))
    count = min(len(ours), len(theirs))
    return ours[:count] == theirs[:count]
