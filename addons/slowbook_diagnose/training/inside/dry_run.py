"""Shorten a job by having each DataLoader end after a few batches. No epoch is skipped."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from slowbook.worker.batches import leading_dimension, length
from slowbook.worker.process import identity
from slowbook.worker.process.job import Job
from slowbook_diagnose.training.inside.records import Shortening

# An epoch's first step includes the epoch's set-up, and its second includes what the loop does only
# for batch 0. So the third is the first typical step.
STEPS_AN_EPOCH = 3
VALIDATION_BATCHES = 8  # enough to use up what a few workers have prefetched


class Shortener:
    """Makes a dry run, by ending each epoch of a DataLoader after a few batches.

    Nothing is cut before the first step.
    """

    def __init__(self, job: Job, clock: Callable[[], float]) -> None:
        self._job, self.recorder, self.clock = job, job.recorder, clock
        self.cuts: list[tuple[int, float]] = []
        self.planned: dict[str, int] = {}
        self.evaluation_loop: Any = None  # Lightning's, while it runs, which has its own limit
        self.is_mid_epoch = False
        self._skipped_steps: float | None = 0.0
        self._skipped_seconds = 0.0

    def begin(self) -> None:
        """Make each of the job's DataLoaders end its epochs after a few batches, from now on."""
        self._job.overrides.batch_filters.append(functools.partial(ShortPass, self))

    def summary(self) -> Shortening:
        """Return where the dry run cut its DataLoaders short, and how many steps that skipped."""
        return Shortening(list(self.cuts), self._skipped_steps, self.is_mid_epoch, self.planned)

    def take_skipped_seconds(self) -> float:
        """Return and reset the estimated time of the validation batches that a dry run skipped."""
        seconds, self._skipped_seconds = self._skipped_seconds, 0.0
        return seconds

    def count_skipped(self, batches: int | None, steps: int, asked_at: list[float]) -> None:
        """Add up the training steps, or validation time, skipped by ending a DataLoader early."""
        given = len(asked_at)
        if batches is None or self._skipped_steps is None:
            self._skipped_steps = None
        elif steps:
            self._skipped_steps += max(0, batches - given) / self.recorder.batches_a_step
        else:
            limit = max(self.evaluation_loop.max_batches) if self.evaluation_loop else batches
            skipped = max(0.0, min(batches, limit) - given)
            self._skipped_seconds += skipped * (asked_at[-1] - asked_at[0]) / (given - 1)


class ShortPass:
    """An iterator over one epoch of a DataLoader, which stops after a few batches."""

    def __init__(self, shortener: Shortener, loader: Any, batches: Iterator[Any]) -> None:
        self._shortener, self._loader, self._batches = shortener, loader, batches
        self._first_step, self._samples = shortener.recorder.count, 0.0
        self._asked_at: list[float] = []
        self._is_cut = False

    def __iter__(self) -> "ShortPass":
        return self

    def __next__(self) -> Any:
        """Return the DataLoader's next batch, or stop early once the dry run has had enough."""
        shortener, count = self._shortener, self._shortener.recorder.count
        steps = count - self._first_step
        if self._samples and not self._is_cut:
            self._asked_at.append(shortener.clock())
            if self._has_given_enough(steps):
                self._is_cut, self._batches = True, iter(())
                shortener.cuts.append((count, self._samples))
                shortener.count_skipped(length(self._loader), steps, self._asked_at)
        if steps:
            shortener.is_mid_epoch = False  # unless another batch follows
        batch = next(self._batches)
        shortener.is_mid_epoch |= bool(steps)
        self._samples += leading_dimension(batch) or 1
        return batch

    def _has_given_enough(self, steps: int) -> bool:
        """Say whether a dry run has had enough steps or validation batches to end this epoch."""
        recorder, given = self._shortener.recorder, len(self._asked_at)
        # Another thread's batches would be cut at a different step in each run.
        if not (recorder.count and identity.is_training_thread()):
            return False
        if steps:
            is_enough = min(steps, given) >= STEPS_AN_EPOCH
        else:  # no step yet: the job is validating, or still accumulating gradients
            is_enough = given >= max(VALIDATION_BATCHES, recorder.batches_a_step + 2)
        return is_enough and given != length(self._loader)
