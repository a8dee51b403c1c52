"""Keep the ranks of a distributed job running the same number of steps."""

import contextlib
import math
from typing import Any, Generator, Iterator, List


class Team:
    """Coordinates the steps of a job's processes. This base class is for a single process.

    It never waits. A subclass coordinates the ranks of a distributed job.
    """

    rank, size = 0, 1
    _stride = 1

    def goes_on(self, wish: bool, most_steps: float = math.inf) -> bool:
        """Say whether to run another step, given this process's `wish` to do so.

        In a distributed job, all ranks continue if any of them wishes to.
        """
        return wish

    def note_step(self) -> None:
        """Tell the coordinator of the ranks that a step has ended. One process ignores this."""

    def gather(self, value: Any = None) -> Generator[None, Any, List[Any]]:
        """Keep running steps until every rank has called this, and return each rank's `value`.

        Call it only from code that every rank is sure to reach.
        """
        yield from ()
        return [value]

    def agree(self, value: Any) -> Generator[None, Any, Any]:
        """Return rank 0's value on every rank, for a decision that ranks could differ on."""
        return (yield from self.gather(value))[0]

    def least(self, value: float) -> float:
        """Return the minimum of `value` over all ranks.

        Every rank must call this between the same two steps.
        """
        return value

    @contextlib.contextmanager
    def in_strides(self, steps: int) -> Iterator[None]:
        """Make the ranks vote on whether to continue only every `steps` steps, in the block.

        Each vote makes the ranks wait for one another.
        """
        self._stride = steps
        try:
            yield
        finally:
            self._stride = 1
