"""Sets of time intervals, with union, intersection and difference."""

import numpy as np
from numpy.typing import ArrayLike


class Spans:
    """A set of time intervals, in which overlapping ones are merged."""

    def __init__(self, starts: ArrayLike, ends: ArrayLike) -> None:
        order = np.argsort(starts)
        first, reach = np.asarray(starts, float)[order], np.asarray(ends, float)[order]
        reach = np.maximum.accumulate(reach)
        opens = np.concatenate([[True], first[1:] > reach[:-1]])[: len(first)]
        self.starts, self.ends = first[opens], reach[np.roll(opens, -1)]
        self._before = np.concatenate([[0.0], np.cumsum(self.ends - self.starts)])

    @property
    def total(self) -> float:
        """The total length of the time intervals."""
        return float(self._before[-1])

    def __or__(self, other: "Spans") -> "Spans":
        """Return the union of two sets of time intervals."""
        return Spans(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __sub__(self, other: "Spans") -> "Spans":
        """Return the parts of this set's time intervals that `other` does not cover."""
        cuts = np.unique(np.concatenate([self.starts, self.ends, other.starts, other.ends]))
        is_kept = self.contain(cuts[:-1]) & ~other.contain(cuts[:-1])
        return Spans(cuts[:-1][is_kept], cuts[1:][is_kept])

    def __and__(self, other: "Spans") -> "Spans":
        """Return the intersection of two sets of time intervals."""
        return self - (self - other)

    def contain(self, moments: np.ndarray) -> np.ndarray:
        """Say for each timestamp whether it lies in one of this set's time intervals.

        An interval includes its start, but not its end.
        """
        return np.searchsorted(self.starts, moments, "right") > np.searchsorted(
            self.ends, moments, "right"
        )

    def between(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return how much time this set's intervals cover between each start and its end."""
        return self._until(ends) - self._until(starts)

    def _until(self, moments: np.ndarray) -> np.ndarray:
        """Return how much time this set's intervals cover before each timestamp."""
        begun = np.searchsorted(self.starts, moments, "right")
        unspent = np.concatenate([[-np.inf], self.ends])[begun] - moments
        return self._before[begun] - np.maximum(unspent, 0)
