"""Decide whether two runs of a job train the same, allowing for the effect of rounding errors.

docs/training.md has the method.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from slowbook.quantities import count
from slowbook_diagnose.training import coverage, printed
from slowbook_diagnose.training.inside.records import FAILED, OUR_FAILURE, Snapshot, TrainingRun

MARGIN = 10  # two runs may differ by this many times the distance that a rounding error causes
# A fraction of a weight's change since the start. One ReLU that rounds the other way moves a
# weight about this far.
ALLOWED_IN_WEIGHTS = 1e-3
ALLOWED_IN_RESULTS = 1e-4  # a fraction of a saved tensor, or of a printed number
# Beyond this distance the training is chaotic. Any two roundings then end about equally far apart,
# so a smaller margin will do.
MOST_NOISE, CHAOTIC_MARGIN = 0.05, 3
# This many steps must be compared before the training turns chaotic. Fewer show too little:
# Adam's first update, for one, depends only on the gradient's sign.
LEAST_CLOSE_STEPS = 5


class Verdict(NamedTuple):
    """Whether two runs train the same and, if they do not, their first difference."""

    same: bool | None  # None if the runs could not be checked
    why: str = ""  # empty if the runs train the same
    what: str = ""  # what differs: one of the kinds in docs/training.md
    step: int | None = None
    last_step: float = 0  # the last step compared; infinite if both runs were compared to the end
    is_exact: bool = False
    weights_apart: float = 0.0  # the weights' final distance, as a share of their change
    chaotic_from: int | None = None  # the step from which rounding hides a small change
    noise: float = 0.0  # how far a rounding error moved the weights


class CannotCheck(Exception):
    """Raised when two runs cannot show whether they train the same. The message says why."""


class Difference(Exception):
    """Raised when two runs are found to train differently. `verdict` says how."""

    def __init__(self, what: str, why: str, step: int | None = None) -> None:
        self.verdict = Verdict(False, why, what, step)


class Judge:
    """Compares a changed run with the original.

    `perturbed` runs the original with rounding errors from a given step on, and `repeated` runs it
    again as it is. Each is called only if it is needed.
    """

    def __init__(
        self,
        original: TrainingRun,
        changed: TrainingRun,
        perturbed: Callable[[int], TrainingRun],
        repeated: Callable[[], TrainingRun],
    ) -> None:
        self._original, self._changed = original, changed
        self._run_perturbed, self._run_repeated = perturbed, repeated
        self._perturbed = original  # a real perturbed run is made once the two runs differ
        self._last_step = _last_comparable_step(original, changed)
        self._noise = self._weights_apart = 0.0
        self._chaotic_from: int | None = None

    def verdict(self) -> Verdict:
        """Judge whether the changed run trains like the original, and report the first difference.

        Endings, weights, step counts, checkpoints and printed numbers are compared.
        """
        try:
            self._compare_endings()
            self._compare_snapshots()
            self._compare_counts()
            self._compare_saves()
            self._compare_printed()
            self._require_changes_seen()
        except Difference as difference:
            return difference.verdict
        except CannotCheck as reason:
            return Verdict(None, str(reason))
        fields = self._last_step, self._is_exact, self._weights_apart, self._chaotic_from
        return Verdict(True, "", "", None, *fields, self._noise)

    @property
    def _is_exact(self) -> bool:
        """Whether the two runs have agreed bit for bit so far."""
        return self._perturbed is self._original

    @property
    def _is_unseeded(self) -> bool:
        """Whether the job makes a random generator with no seed."""
        return not all(seed.value for seed in self._original.outputs.seeds)

    def _compare_endings(self) -> None:
        """Raise if the changed run failed sooner than the original, or nothing can be compared."""
        original, changed = self._original, self._changed
        for run in (original, changed):
            _require_a_record(run, may_have_failed=run is changed)
        if changed.ending == FAILED and (original.reached_end or changed.steps < original.steps):
            if changed.shortening.cuts and changed.why.startswith("StopIteration"):
                raise CannotCheck("it needs more batches than a dry run gives")
            when = f" after step {changed.steps:,}" if changed.steps else ""
            raise Difference("ending", f"it fails{when}, with {changed.why}", changed.steps or None)
        _require_a_record(changed)
        outputs = original.outputs
        has_numbers = outputs.weights or outputs.saves or outputs.printed
        if not (
            has_numbers or any(snapshot.result or snapshot.batch for snapshot in outputs.snapshots)
        ):
            raise CannotCheck("it has no weights, losses, outputs or batches to compare")

    def _compare_snapshots(self) -> None:
        """Raise if the two runs' weights, optimizer settings or batches differ beyond rounding."""
        original, changed = self._original, self._changed
        places = _matching_weights(original, changed)
        trains = any(np.any(snapshot.changes) for snapshot in original.outputs.snapshots)

        def values(snapshot: Snapshot, order: Sequence[int | None]) -> np.ndarray:
            """Return a snapshot's weight changes as an array, with the weights in `order`.

            If the job trains no weights, return the snapshot's loss or model output instead.
            """
            if not trains:
                return np.array([snapshot.result], dtype=float)
            known = dict(enumerate(snapshot.changes))
            return np.array([known.get(n, [0.0] * 17) for n in order])  # type: ignore[arg-type]

        own_order, others = [expected for expected, _ in places], [other for _, other in places]
        previous, batches_agreed = 0, True
        for ours, theirs in zip(
            original.outputs.snapshots, changed.outputs.snapshots, strict=False
        ):
            if ours.step != theirs.step or ours.step > self._last_step:
                break
            _compare_settings(ours, theirs)
            first, second = values(ours, own_order), values(theirs, others)
            if first.shape != second.shape:
                raise CannotCheck("only one of the two calls a model")
            if self._is_exact and not np.array_equal(first, second, equal_nan=True):
                self._perturbed = _require_a_record(self._run_perturbed(previous))
            noisy = [
                snapshot
                for snapshot in self._perturbed.outputs.snapshots
                if snapshot.step == ours.step
            ]
            if noisy and not self._is_exact:
                apart = self._beyond_noise(first, second, values(noisy[0], own_order), ours)
                if apart:
                    row, share = apart
                    self._raise_for(places[row] if trains else None, share, ours, theirs, previous)
            elif not noisy:  # rounding alone ended the perturbed run sooner, as by early stopping
                self._chaotic_from = self._chaotic_from or ours.step
            # Other samples can move the weights less than rounding does, so the batches must agree
            # too, unless they differed from the start or rounding alone changes them.
            must_agree = batches_agreed and ours.step > LEAST_CLOSE_STEPS and not self._is_exact
            must_agree = must_agree and all(record.batch == ours.batch for record in noisy)
            if ours.batch != theirs.batch and (must_agree or not (trains or ours.result)):
                raise Difference("samples", f"by step {ours.step:,}, the batches differ", ours.step)
            previous, batches_agreed = ours.step, batches_agreed and ours.batch == theirs.batch

    def _beyond_noise(
        self, first: np.ndarray, second: np.ndarray, noisy: np.ndarray, at: Snapshot
    ) -> tuple[int, float] | None:
        """Find the weight that differs most between two runs, beyond what rounding explains.

        Return its index and relative distance, or None. `noisy` comes from the original run with
        rounding errors added. Raise CannotCheck if those errors hide any change from the start.
        """
        noise = _typical_distance(first, noisy)
        if self._noise == 0 and (self._is_unseeded or not noise <= ALLOWED_IN_WEIGHTS):
            self._require_repeatable(at)
        is_early = self._noise == 0 or at.step <= LEAST_CLOSE_STEPS
        if is_early and not noise <= MOST_NOISE:
            raise CannotCheck(f"by step {at.step:,}, a rounding error hides any other change")
        if not noise <= MOST_NOISE:
            self._chaotic_from = self._chaotic_from or at.step
        self._noise, self._weights_apart = max(self._noise, noise), _typical_distance(first, second)
        if self._chaotic_from and at.step <= self._original.steps:
            return None  # two runs need not drift apart at the same time, so only the end counts
        allowed = self._margin * self._noise + ALLOWED_IN_WEIGHTS
        return _furthest_off(first, second, noisy, self._margin, allowed)

    def _raise_for(
        self,
        place: tuple[int | None, int | None] | None,
        share: float,
        ours: Snapshot,
        theirs: Snapshot,
        previous: int,
    ) -> None:
        """Raise a `Difference` that names the differing weight or loss, and the step it began at.

        `place` is the weight's index in each of the two runs, or None for the loss or model output.
        """
        original, changed = self._original, self._changed
        losses = zip(original.outputs.losses, changed.outputs.losses, strict=False)
        began = next((n for n, (a, b) in enumerate(losses, start=1) if a != b), 0)
        step = began if previous < began <= ours.step else min(ours.step, original.steps)
        when = f"at step {step:,}" if began == step or previous + 1 == step else f"by step {step:,}"
        when = "in the end" if ours.step > original.steps and step != began else when
        what, description = "loss", f"the loss or the model's output differs {_by(share)}"
        if place:
            run, index = (changed, place[1]) if place[0] is None else (original, place[0])
            name = run.outputs.weights[index or 0].name
            what, description = "update", f"the training of {name} differs {_by(share)}"
            if None in place:
                description = f"{name} starts from other values, or only one of the two trains it"
        if ours.batch and theirs.batch and ours.batch != theirs.batch:
            what, description = "samples", f"the samples differ, and {description}"
        raise Difference(what, f"{when}, {description}", step)

    def _require_repeatable(self, at: Snapshot) -> None:
        """Raise CannotCheck unless a rerun of the original job reproduces the snapshot `at`."""
        again = _require_a_record(self._run_repeated())
        # Two draws of an unseeded generator can be close by chance, so then only equality counts.
        agree = _are_equal if self._is_unseeded else _are_close
        for same in (snapshot for snapshot in again.outputs.snapshots if snapshot.step == at.step):
            # Adam's first update hardly depends on the gradient's size, so the loss counts too.
            pairs = (at.changes, same.changes), ([at.result], [same.result])
            if at.batch == same.batch and all(agree(*pair) for pair in pairs):
                return
        seeds = self._original.outputs.seeds
        lines = [str(s.where) for s in seeds if not s.value or s not in again.outputs.seeds]
        lines += [use.generator for use in self._original.loaders if use.generator]
        advice = f"Give a fixed seed at {', and at '.join(dict.fromkeys(lines))}"
        if not lines:
            advice = (
                "Python's, NumPy's and torch's own generators were seeded, so look for another: an "
                "environment's reset(), a library's random_state, or threads"
            )
        raise CannotCheck(f"the original does not repeat itself. {advice}")

    def _compare_counts(self) -> None:
        """Raise if the runs differ in their numbers of steps, or the changed one validates less."""
        original, changed, last = self._original, self._changed, self._last_step
        for name, planned in original.shortening.planned.items():
            if (other := changed.shortening.planned.get(name, planned)) != planned:
                raise Difference("setting", f"its trainer plans {other:,} {name}, not {planned:,}")
        shorter = min(original, changed, key=lambda run: run.steps)
        if original.steps != changed.steps and shorter.reached_end and last >= shorter.steps:
            if self._perturbed.steps != original.steps and self._perturbed.reached_end:
                raise CannotCheck("rounding alone changes how many steps the original takes")
            ours, theirs = (
                f"{'' if run.reached_end else 'at least '}{run.steps:,}"
                for run in (original, changed)
            )
            raise Difference("steps", f"it takes {theirs} steps, not {ours}", shorter.steps)
        ours_at, theirs_at = (
            [step for step in run.outputs.validations if step <= last]
            for run in (original, changed)
        )
        if len(theirs_at) < len(ours_at):
            step = min(set(ours_at) - set(theirs_at)) - 1
            counts = f"{count(len(theirs_at), 'time')}, not {len(ours_at):,}"
            raise Difference("evaluation", f"it validates {counts}: not after step {step:,}", step)

    def _compare_saves(self) -> None:
        """Raise if the two runs save different numbers of checkpoints, or different tensors."""
        ours, theirs, noisy = (
            [save for save in run.outputs.saves if save.step < self._last_step]
            for run in (self._original, self._changed, self._perturbed)
        )
        if [save.step for save in noisy] != [save.step for save in ours]:
            # Rounding alone changes when the job saves, as it does when the best model is kept.
            ours, theirs, noisy = ours[-1:], theirs[-1:], noisy[-1:] or ours[-1:]
        if len(ours) != len(theirs):
            pairs = itertools.zip_longest(ours, theirs)
            odd = next(a or b for a, b in pairs if not (a and b and a.step == b.step))
            counts = f"{count(len(theirs), 'time')}, not {len(ours):,}"
            raise Difference("checkpoint", f"it saves {counts}", odd.step)
        for expected, other, perturbed in zip(ours, theirs, noisy, strict=True):
            description = f"what {other.where or 'it'} saves after step {other.step:,}"
            if expected.shapes != other.shapes:
                raise Difference("checkpoint", f"{description} has other tensors", expected.step)
            is_drifting = (
                expected.step >= (self._chaotic_from or math.inf) and expected is not ours[-1]
            )
            if is_drifting or perturbed.shapes != expected.shapes:
                continue
            first, second, third = (np.array(save.tensors) for save in (expected, other, perturbed))
            if apart := _furthest_off(first, second, third, self._margin, self._allowed_share):
                raise Difference(
                    "checkpoint", f"{description} differs {_by(apart[1])}", expected.step
                )

    def _compare_printed(self) -> None:
        """Raise if the runs print different numbers."""

        def table(run: TrainingRun) -> printed.Table:
            """Return a run's printed lines, grouped by their words."""
            return printed.group_lines(run.outputs.printed, self._last_step)

        def repeated() -> printed.Table:
            """Return the printed lines of a second run of the original."""
            again = _require_a_record(self._run_repeated())
            if _last_comparable_step(self._original, again) < self._last_step:
                raise CannotCheck("a second run of the original did not come as far as the first")
            return table(again)

        tables = table(self._original), table(self._changed), repeated, table(self._perturbed)
        for step, why in printed.differences(*tables, MARGIN, self._allowed_share, self._is_exact):
            raise Difference("printed", why, step)

    def _require_changes_seen(self) -> None:
        """Raise CannotCheck if edited code may take effect too late for the check to notice.

        Once rounding errors have grown large, they hide a small change to the weights.
        """
        if step := self._chaotic_from:
            changed = coverage.differing(self._changed.coverage, self._original.coverage)
            if later := [piece for piece in changed if coverage.could_act_later(piece, step)]:
                raise CannotCheck(
                    f"from step {step:,} on, rounding hides a change to the weights, and the code "
                    f"at {coverage.in_words(later)} could make one. Check a shorter job"
                )

    @property
    def _allowed_share(self) -> float:
        """How far a saved tensor or printed number may be off, as a fraction of its size."""
        return self._margin * max(self._noise, self._weights_apart) + ALLOWED_IN_RESULTS

    @property
    def _margin(self) -> float:
        """The allowed distance between two runs, as a multiple of what a rounding error causes."""
        return CHAOTIC_MARGIN if self._chaotic_from else MARGIN


def _require_a_record(run: TrainingRun, may_have_failed: bool = False) -> TrainingRun:
    """Return a run, or raise if it recorded nothing that can be compared."""
    if run.ending == OUR_FAILURE:
        raise CannotCheck(f"slowbook's own code failed, with {run.why}")
    if not (run.steps or may_have_failed):
        raise CannotCheck(f"a run under slowbook's checks ended with {run.why}")
    return run


def _last_comparable_step(first: TrainingRun, second: TrainingRun) -> float:
    """Return the last step up to which two runs can be compared.

    Dry runs are comparable only while their DataLoaders were cut short at the same points.
    """
    last = math.inf if first.reached_end and second.reached_end else min(first.steps, second.steps)
    cuts = ([tuple(cut) for cut in run.shortening.cuts] for run in (first, second))
    for ours, theirs in itertools.zip_longest(*cuts, fillvalue=(math.inf,)):
        if ours != theirs:
            step = min(ours[0], theirs[0])
            is_over = any(run.reached_end and step > run.steps for run in (first, second))
            return last if is_over else min(last, step)
    return last


def _matching_weights(
    first: TrainingRun, second: TrainingRun
) -> list[tuple[int | None, int | None]]:
    """Pair two runs' weights by shape and initial values, since a rewrite may rename them.

    Return pairs of indices. A weight that only one run has is paired with None, and then counts as
    never changing.
    """
    waiting: dict[str, list[int]] = defaultdict(list)
    for place, weight in enumerate(second.outputs.weights):
        waiting[_start(weight.shape, weight.start)].append(place)
    pairs: list[tuple[int | None, int | None]] = []
    for place, weight in enumerate(first.outputs.weights):
        alike = waiting[_start(weight.shape, weight.start)]
        pairs.append((place, alike.pop(0) if alike else None))
    return pairs + [(None, place) for places in waiting.values() for place in places]


def _start(shape: list[int], start: list[float]) -> str:
    """Return a key that identifies a weight by its shape and initial values."""
    return repr((shape, [f"{value:.5g}" for value in start]))


def _compare_settings(ours: Snapshot, theirs: Snapshot) -> None:
    """Raise if the optimizers' settings differ between two snapshots."""
    if len(ours.settings) == len(theirs.settings):
        for expected, other in zip(ours.settings, theirs.settings, strict=True):
            for name in (
                name for name in expected if expected[name] != other.get(name, expected[name])
            ):
                description = f"by step {ours.step:,}, the optimizer's {name} is {other[name]}"
                raise Difference("setting", f"{description}, not {expected[name]}", ours.step)


def _distances(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the L2 distance between each pair of rows in two arrays, and the pair's larger norm.

    Each row is the fingerprint of one tensor: a few sums that summarize its values.
    """
    is_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    distances = np.linalg.norm(np.where(is_equal, 0, first - second), axis=1)
    sizes = (np.linalg.norm(np.nan_to_num(run), axis=1) for run in (first, second))
    return np.nan_to_num(distances, nan=math.inf, posinf=math.inf), np.maximum(*sizes)


def _typical_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the median relative distance between two sets of tensors.

    The median ignores a tensor that learns only noise, such as a bias before a batch norm.
    """
    distances, sizes = _distances(first, second)
    return float(np.median(distances[sizes > 0] / sizes[sizes > 0])) if sizes.any() else 0.0


def _are_equal(ours: list[list[float]], theirs: list[list[float]]) -> bool:
    """Say whether two lists of tensor fingerprints (numeric summaries) are exactly equal."""
    return np.array_equal(ours, theirs, equal_nan=True)


def _are_close(ours: list[list[float]], theirs: list[list[float]]) -> bool:
    """Say whether two lists of tensor fingerprints (numeric summaries) agree up to rounding."""
    first, second = np.array(ours), np.array(theirs)
    if first.shape != second.shape:
        return False
    return not first.size or _typical_distance(first, second) <= ALLOWED_IN_WEIGHTS


def _furthest_off(
    first: np.ndarray, second: np.ndarray, noisy: np.ndarray, margin: float, allowed_share: float
) -> tuple[int, float] | None:
    """Find the tensor that differs most between two runs, among those beyond their tolerance.

    Return its index and relative distance, or None. A tensor may differ by `allowed_share` of its
    norm, or by `margin` times its distance from `noisy`, a run with rounding errors added.
    """
    distances, sizes = _distances(first, second)
    # A tensor that is tiny beside the typical one holds only rounding errors.
    norms = np.linalg.norm(np.nan_to_num(first), axis=1)
    allowed = allowed_share * np.maximum(norms, ALLOWED_IN_RESULTS * np.median(sizes))
    allowed = np.maximum(allowed, margin * _distances(first, noisy)[0])
    shares = np.where(distances > allowed, distances / np.maximum(sizes, 1e-300), 0)
    return (int(shares.argmax()), float(shares.max())) if shares.any() else None


def _by(share: float) -> str:
    """Format a relative difference as a phrase such as "by about 3%"."""
    return f"by about {percent(share)}" if math.isfinite(share) else "by being NaN"


def percent(share: float) -> str:
    """Format a fraction as a percentage with two significant digits."""
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"
