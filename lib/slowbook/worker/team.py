"""The processes that take a job's steps together."""

import contextlib
import math
from typing import Any, Generator, Iterator, List


class Team:
    """A job that has one process is a team of one, which never waits. Ranks have a subclass."""

    rank, size = 0, 1
    _stride = 1

    def goes_on(self, wish: bool, most_steps: float = math.inf) -> bool:
        """Say whether to take another step. No stride is longer than `most_steps`."""
        return wish

    def note_step(self) -> None:
        pass

    def gather(self, value: Any = None) -> Generator[None, Any, List[Any]]:
        """Take steps until every rank has come here, and return their values.

        Use it only where all of them are sure to come.
        """
        yield from ()
        return [value]

    def agree(self, value: Any) -> Generator[None, Any, Any]:
        """Return rank 0's value, for a decision that a clock or chance has a say in."""
        return (yield from self.gather(value))[0]

    def least(self, value: float) -> float:
        """Return the least of all the ranks' values. All must ask between the same two steps."""
        return value

    @contextlib.contextmanager
    def in_strides(self, steps: int) -> Iterator[None]:
        """Vote only once in so many steps, since each vote makes the ranks wait for each other."""
        self._stride = steps
        try:
            yield
        finally:
            self._stride = 1
