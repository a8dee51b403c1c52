"""The loop of every comparison across processes, and its stopping rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from slowbook.measure.statistics import FEWEST_PAIRS, MOST_PAIRS


@dataclass(frozen=True)
class StoppingStatus:
    """Whether a comparison's result is decided and precise, and about how many pairs each needs."""

    decided: bool = False
    precise: bool = False
    pairs_to_decide: int = FEWEST_PAIRS + 1
    pairs_to_be_precise: int = FEWEST_PAIRS + 1


@dataclass(frozen=True)
class TimeAllowance:
    """A comparison's time limits, in seconds from its start."""

    planned: float  # trials are sized to this, and until then a decided result is made more precise
    fair_share: (
        float  # beyond this, it takes time from later comparisons only to get its fewest pairs
    )
    cap: float
    fewest_pairs: int = FEWEST_PAIRS


@dataclass
class PairLoop:
    """Iterates until a comparison's result is settled, or there is no time for more trials.

    In each iteration the caller measures one pair of trials, and updates `pair_seconds`, `pairs`
    and `stopping_status`.
    """

    allowance: TimeAllowance
    clock: Callable[[], float]
    began: float
    pair_seconds: float = 0.0
    pairs: int = 0
    stopping_status: StoppingStatus = StoppingStatus()

    def __iter__(self) -> Iterator[None]:
        yield
        while self.pairs < MOST_PAIRS and not (
            self.stopping_status.decided and self.stopping_status.precise
        ):
            if self.elapsed + self.pair_seconds > self._limit:
                return
            yield

    @property
    def elapsed(self) -> float:
        """The seconds since the comparison began."""
        return self.clock() - self.began

    def seconds_left(self) -> float:
        """Estimate how much longer the comparison will take, given that it goes on."""

        def until(wanted: int, limit: float) -> float:
            """Estimate the seconds until `wanted` pairs are measured, within a time limit."""
            pairs_left = min(wanted, MOST_PAIRS) - self.pairs
            return min(pairs_left * self.pair_seconds, limit - self.elapsed)

        deciding = until(self.stopping_status.pairs_to_decide, self._limit)
        refining = until(self.stopping_status.pairs_to_be_precise, self.allowance.planned)
        return max(self.pair_seconds, deciding, refining)

    @property
    def _limit(self) -> float:
        """The comparison's time limit in seconds, which depends on its result so far."""
        if self.stopping_status.decided:
            return self.allowance.planned
        has_enough = self.pairs >= self.allowance.fewest_pairs
        return self.allowance.fair_share if has_enough else self.allowance.cap
