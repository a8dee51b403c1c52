"""Whether two rehearsals train alike: no further apart than rounding alone carries the first.

docs/rehearsal.md has the reasons.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slowbook.explain.passes import compared_samples
from slowbook.records.rehearsal import FAILED, LoaderUse, Rehearsal, Sketch, Update, Work

MARGIN = 4  # times what rounding did
ALWAYS_ALLOWED = 1e-4  # of a value's own size
# Beyond this, rounding would hide a fault as large as a dropped zero_grad.
MOST_NOISE = 0.1
FEWEST_STEPS = 2  # gradients that pile up show only in the second
SAME_WEIGHTS = 1e-3
SAME_COUNT = 0.02  # the rows of an evaluation that was cut short are worked out, not counted
NOTHING_TO_COMPARE = "it calls no model, and has no loss or update to compare"


class Verdict(NamedTuple):
    same: bool | None  # None if that could not be checked
    why: str
    # Where they differ: samples, setting, loss, gradient, update, mode, evaluation, checkpoint,
    # steps or ending.
    what: str = ""
    step: int | None = None
    is_exact: bool = False
    steady_steps: int | None = None  # if rounding had carried the numbers too far after so many


class Unchecked(Exception):
    """The original gives nothing steady to judge by."""


class Judge:
    """`nudge` rehearses the original with its weights moved by a rounding error, if need be."""

    def __init__(
        self, original: Rehearsal, changed: Rehearsal, nudge: Callable[[], Rehearsal]
    ) -> None:
        self._original, self._changed, self._nudge = original, changed, nudge
        self._is_exact, self._steady_steps = True, None  # type: bool, int | None
        self._noise = dict.fromkeys(("loss", "gradient", "update", "evaluation"), 0.0)
        self._batches_agree = True  # so far. A rewrite may lay the same samples out otherwise

    def verdict(self) -> Verdict:
        original, changed = self._original, self._changed
        if changed.ending == FAILED and original.ending != FAILED:
            step = changed.after.number if changed.after else None
            return Verdict(
                False,
                f"it fails{f' after step {step:,}' if step else ''}, with {changed.why}",
                "ending",
                step,
            )
        if not original.steps:
            return Verdict(None, f"the original fails, with {original.why}")
        if not any(w.losses or w.updates or w.outputs for w in original.steps):
            return Verdict(None, NOTHING_TO_COMPARE)
        if not np.isfinite(original.steps[0].losses).all():
            return Verdict(None, "the original's loss is not a finite number")
        try:
            difference = next(self._differences(), None)
        except Unchecked as reason:
            return Verdict(None, str(reason))
        first = original.steps[0]
        what = (
            "losses, gradients and updates"
            if first.updates
            else "losses"
            if first.losses
            else "outputs"
        )
        agree = f"the {what} agree {'exactly' if self._is_exact else 'up to rounding'}"
        return difference or Verdict(True, agree, "", None, self._is_exact, self._steady_steps)

    def _differences(self) -> Iterator[Verdict]:
        original, changed = self._original, self._changed
        for same, ours, theirs in _compared_loaders(original, changed):
            if same is False:
                yield Verdict(False, _other_samples(ours, theirs), "samples")
        if None in self._places.values() and changed.weights:
            lost = next(n for n, place in self._places.items() if place is None)
            yield Verdict(False, f"it does not train {original.weights[lost].name}", "gradient", 1)
        both_end = original.is_whole and changed.is_whole
        works = [
            [*r.steps, *([r.after] if r.after and both_end else [])] for r in (original, changed)
        ]
        for place, (ours, theirs) in enumerate(zip(*works, strict=False)):
            is_last = [each is r.after for each, r in ((ours, original), (theirs, changed))]
            at = "after the last step" if is_last[0] else f"at step {ours.number:,}"
            if (ours.number, is_last[0]) != (theirs.number, is_last[1]):
                yield Verdict(
                    False, self._other_steps(ours.number), "steps", min(ours.number, theirs.number)
                )
            for what, why in self._of_a_step(place, ours, theirs):
                when = at.replace("at step", "before step") if what == "evaluation" else at
                yield Verdict(False, f"{when}, {why}", what, ours.number)
        saves = [each.counts.get("saves", 0) for each in (original, changed)]
        if both_end and saves[0] != saves[1]:
            pairs = zip(original.steps, changed.steps, strict=False)
            step = next((a.number for a, b in pairs if a.saves != b.saves), None)
            at = f"by step {step:,}" if step else "at its end"
            yield Verdict(
                False,
                f"{at}, it saves {'less' if saves[1] < saves[0] else 'more'} often",
                "checkpoint",
                step,
            )
        for name, count in original.planned.items():
            if changed.planned.get(name, count) != count:
                yield Verdict(
                    False,
                    f"its trainer plans {changed.planned[name]:,} {name}, not {count:,}",
                    "setting",
                )
        if both_end and original.saved and changed.saved and self._steady_steps is None:
            saved = [[each.saved or []] for each in (original, changed)]
            if (
                saved[0] != saved[1]
                and _apart(*saved)
                > MARGIN * _apart(saved[0], [self._nudged.saved or original.saved]) + ALWAYS_ALLOWED
            ):
                yield Verdict(
                    False, f"what it saves last differs by {_percent(*saved)}", "checkpoint"
                )

    def _other_steps(self, number: int) -> str:
        ours, theirs = (
            each.after.number if each.after else 0 for each in (self._original, self._changed)
        )
        if ours != theirs and self._original.is_whole and self._changed.is_whole:
            return f"it takes {theirs:,} steps in all, not {ours:,}"
        return f"its loops do not come to step {number:,} as the original's do"

    def _of_a_step(self, place: int, ours: Work, theirs: Work) -> Iterator[tuple[str, str]]:
        yield from _of_structure(ours, theirs)
        others = [
            self._in_our_order(*pair) for pair in zip(ours.updates, theirs.updates, strict=True)
        ]
        outputs = [
            (a, b) for a, b in zip(ours.outputs, theirs.outputs, strict=False) if a.shape == b.shape
        ]
        has_other_batches = bool(ours.batches and theirs.batches) and ours.batches != theirs.batches
        are_equal = _equal(ours.losses, theirs.losses) and _equal(
            [u[2:] for u in ours.updates], [u[2:] for u in others]
        )
        if are_equal and all(_equal(a.sketch, b.sketch) for a, b in outputs):
            self._batches_agree &= not has_other_batches
            return
        self._is_exact = False
        noisy = self._noisy(place, ours)
        blames_samples = has_other_batches and self._batches_agree
        self._batches_agree &= not has_other_batches
        if noisy is None:
            yield from [("samples", "the samples differ")] * blames_samples
            return
        starts = [
            [each.start for each in self._original.weights],
            [self._changed.weights[n or 0].start for n in self._places.values()],
        ]
        if place == 0 and _apart(*starts) > SAME_WEIGHTS:
            raise Unchecked(
                "the two start from different weights. Give both the same seed, and "
                "make the layers in the same order"
            )
        for what, why in self._of_numbers(ours, theirs._replace(updates=others), noisy):
            yield ("samples", f"the samples differ, and {why}") if blames_samples else (what, why)

    def _of_numbers(self, ours: Work, theirs: Work, noisy: Work) -> Iterator[tuple[str, str]]:
        three = ours, theirs, noisy
        losses = [[each.losses] for each in three]
        are_alike = len({len(each.losses) for each in three}) == 1
        # One number can agree by luck, so the gradients' noise has a say too.
        if are_alike and (by := self._beyond("loss", losses, self._noise["gradient"] / 10)):
            yield "loss", f"the loss differs by {by}"
        for updates in zip(*(each.updates for each in three), strict=True):
            gradients = [each.gradients for each in updates]
            # A fault may touch only a weight that is too small to show among the rest.
            negligible = ALWAYS_ALLOWED / 10 * float(np.linalg.norm(gradients[0]))
            gaps = []
            for place, own, other, nudged in zip(updates[0].weights, *gradients, strict=True):
                allowed = (
                    MARGIN * (_apart([own], [nudged]) + self._noise["gradient"]) + ALWAYS_ALLOWED
                )
                if (
                    not _apart([own], [other]) <= allowed
                    and not np.linalg.norm(np.subtract(own, other)) <= negligible
                ):
                    gaps.append(
                        (_apart([own], [other]), self._original.weights[place].name, own, other)
                    )
            for _, name, own, other in sorted(gaps, reverse=True)[:1]:
                how = f"differs by {_percent([own], [other])}" if any(other) else "is missing"
                yield "gradient", f"the gradient of {name} {how}"
            if by := self._beyond("update", [each.changes for each in updates]):
                yield "update", f"the step that the weights take differs by {by}"
        for own, other, nudged in zip(*(each.outputs for each in three), strict=False):
            if own.shape == other.shape == nudged.shape:
                sketches = [[each.sketch] for each in (own, other, nudged)]
                if by := self._beyond("evaluation", sketches, self._noise["gradient"] / 10):
                    yield "evaluation", f"what the model gives in evaluation differs by {by}"

    def _beyond(self, what: str, three: Sequence[Sequence[Sketch]], allowed: float = 0.0) -> str:
        """Return by how much the first two differ, if that is more than rounding would explain."""
        original, changed, nudged = three
        self._noise[what] = max(self._noise[what], _apart(original, nudged))
        is_within = (
            _apart(original, changed) <= MARGIN * self._noise[what] + ALWAYS_ALLOWED + allowed
        )
        return "" if is_within else _percent(original, changed)

    def _noisy(self, place: int, ours: Work) -> Work | None:
        """Return the nudged original's step, unless rounding has by now carried it too far."""
        nudged = self._nudged
        noisy = [*nudged.steps, nudged.after][place] if place <= len(nudged.steps) else None
        noise = math.inf
        if noisy and _layout(noisy) == _layout(ours) and self._steady_steps is None:
            values = [
                [g for u in w.updates for g in u.gradients] or [w.losses or [0.0]]
                for w in (ours, noisy)
            ]
            if not (ours.updates or ours.losses):
                values = [[o.sketch for o in w.outputs] for w in (ours, noisy)]
            noise = _apart(*values)
        if noise <= MOST_NOISE:
            self._noise["gradient"] = max(self._noise["gradient"], noise)
            return noisy
        if place < FEWEST_STEPS or (
            noisy
            and self._steady_steps is None
            and noisy.number == ours.number
            and noisy.batches != ours.batches
        ):
            raise Unchecked(f"the original does not repeat itself. {self._what_to_seed()}")
        self._steady_steps = self._steady_steps or place
        return None

    def _what_to_seed(self) -> str:
        first, second = self._original.seeds, self._nudged.seeds
        lines = [str(each.where) for each in first if not each.value or each not in second]
        if lines:
            return f"Give a fixed seed at {', and at '.join(dict.fromkeys(lines))}"
        return (
            "Python's, NumPy's and torch's own generators were seeded, so look for another: an "
            "environment's reset(), a library's random_state, threads, or a GPU's atomic sums"
        )

    @cached_property
    def _nudged(self) -> Rehearsal:
        return self._nudge()

    @cached_property
    def _places(self) -> dict[int, int | None]:
        """For each of the original's weights, its place among the other's."""
        ours, theirs = self._original.weights, self._changed.weights
        # By their names, or else by their first values.
        for fields in (slice(0, 2), slice(1, 3)):
            own, other = ([each[fields] for each in weights] for weights in (ours, theirs))
            if all(own.count(each) == other.count(each) == 1 for each in other):
                return {n: other.index(key) if key in other else None for n, key in enumerate(own)}
        if [each.shape for each in ours] == [each.shape for each in theirs]:
            return {n: n for n in range(len(ours))}
        raise Unchecked("the two do not have the same weights to compare")

    def _in_our_order(self, ours: Update, theirs: Update) -> Update:
        if not all(self._places[n] in theirs.weights for n in ours.weights):
            raise Unchecked("their optimizers do not have the same weights")
        order = [theirs.weights.index(self._places[n] or 0) for n in ours.weights]
        gradients, changes = ([each[n] for n in order] for each in theirs[2:])
        return theirs._replace(gradients=gradients, changes=changes)


def _of_structure(ours: Work, theirs: Work) -> Iterator[tuple[str, str]]:
    """Yield the differences that no rounding would explain."""
    if len(ours.updates) != len(theirs.updates):
        yield "update", f"its optimizers take {len(theirs.updates)} steps, not {len(ours.updates)}"
    for update, other_update in zip(ours.updates, theirs.updates, strict=True):
        for own, other in zip(update.settings, other_update.settings, strict=False):
            for name in (
                n
                for n in own
                if own[n] != other.get(n, own[n])
                and len(update.settings) == len(other_update.settings)
            ):
                yield "setting", f"the optimizer's {name} is {other[name]}, not {own[name]}"
    if theirs.frozen_layer and not ours.frozen_layer:
        yield "mode", f"it trains with its {theirs.frozen_layer} in eval mode"
    # Trimming keeps the rows, and a batch of what were single calls keeps the numbers.
    pairs = zip(ours.evaluated, theirs.evaluated, strict=True)
    if not any(math.isclose(*pair, rel_tol=SAME_COUNT) for pair in pairs):
        yield (
            "evaluation",
            f"it evaluates {theirs.evaluated[0]:,.0f} rows, not {ours.evaluated[0]:,.0f}",
        )


def has_same_samples(original: Rehearsal, changed: Rehearsal) -> bool | None:
    found = [same for same, _, _ in _compared_loaders(original, changed)]
    return False if False in found else True if found and None not in found else None


def _compared_loaders(
    original: Rehearsal, changed: Rehearsal
) -> Iterator[tuple[bool | None, LoaderUse, LoaderUse]]:
    """Judge the loaders' whole epochs, where both have the same loaders."""
    if len(original.loaders) == len(changed.loaders):
        for ours, theirs in zip(original.loaders, changed.loaders, strict=True):
            if ours.stream and theirs.stream:
                yield compared_samples(ours.stream, theirs.stream)[0], ours, theirs
            else:  # of an epoch that is too long to list, the steps show the batches that ran
                is_listed = ours.samples and theirs.samples
                yield ours.samples == theirs.samples or not is_listed, ours, theirs


def _other_samples(ours: LoaderUse, theirs: LoaderUse) -> str:
    loader = f"the loader at {theirs.made_at}" if theirs.made_at else "its loader"
    if not (ours.samples and theirs.samples):
        return (
            f"{loader} skips or repeats samples. An iterable dataset must give each worker its "
            "own part: see torch.utils.data.get_worker_info"
        )
    counts = ours.samples[0], theirs.samples[0], ours.samples[1], theirs.samples[1]
    kind, before, after = (
        ("", *counts[:2]) if counts[0] != counts[1] else ("distinct ", *counts[2:])
    )
    return f"{loader} gives {after:,} {kind}samples in an epoch, not {before:,}"


def _layout(work: Work) -> object:
    return (
        work.number,
        [len(each.gradients) for each in work.updates],
        len(work.losses),
        len(work.outputs),
    )


def _equal(first: object, second: object) -> bool:
    return first == second or repr(first) == repr(second)  # which is so of two NaNs


def _apart(first: Sequence[Sketch], second: Sequence[Sketch]) -> float:
    """Return their distance over their size. It is not a number if only one holds such."""
    if _equal(first, second):
        return 0.0
    size = max(np.linalg.norm(first), np.linalg.norm(second))
    return float(np.linalg.norm(np.subtract(first, second)) / size)


def _percent(first: Sequence[Sketch], second: Sequence[Sketch]) -> str:
    apart = _apart(first, second)
    return f"about {float(f'{100 * apart:.2g}'):g}%" if math.isfinite(apart) else "being NaN"
