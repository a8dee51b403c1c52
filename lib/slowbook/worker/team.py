"""The processes that take a job's steps together."""

import contextlib
import math
from typing import Any, Generator, Iterator, List


class Team:
    """A job that has one process is a team of one, which never waits. Ranks have a subclass."""

    rank, size = 0, 1
    _stride = 1

    def goes_on(self, wish: bool, most_steps: float = math.inf) -> bool:
        """Say whether to take another step. Ranks do so if any of them wishes to."""
        return wish

    def note_step(self) -> None:
        """Called at the end of each step."""

    def gather(self, value: Any = None) -> Generator[None, Any, List[Any]]:
        """Take steps until every rank has come here, and return their values.

        Use it only where all of them are sure to come.
        """
        yield from ()
        return [value]

    def agree(self, value: Any) -> Generator[None, Any, Any]:
        """Return rank 0's value on every rank, for a decision that ranks could differ on."""
        return (yield from self.gather(value))[0]

    def least(self, value: float) -> float:
        """Return the least of all the ranks' values. All must ask between the same two steps."""
        return value

    @contextlib.contextmanager
    def in_strides(self, steps: int) -> Iterator[None]:
        """Have the ranks vote only once in this many steps, since each vote makes them wait."""
        self._stride = steps
        try:
            yield
        finally:
            self._stride = 1
