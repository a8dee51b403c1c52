"""Keep the ranks on the same step, without using the job's own process group.

A rank that stopped one step before the others would leave them waiting for ever. So before a
step they vote, and it is taken by all if any of them wants it.
"""

import contextlib
import math
import time
from collections.abc import Generator
from typing import Any

from slowbook.worker.process import sockets
from slowbook.worker.process.channel import Channel
from slowbook.worker.process.failures import Misuse
from slowbook.worker.team import Team

STEP, STOP, ARRIVED = "step", "stop", "arrived"


class Ranks(Team):
    def __init__(self, rank: int, size: int, folder: str) -> None:
        self.rank, self.size, self._folder = rank, size, folder
        self._steps_owed = 0
        self._others: list[Channel] = []  # rank 0 connects to every other rank, and they only to it
        if rank == 0:
            self._listener = sockets.listen(folder, sockets.TO_RANK_0)

    def goes_on(self, wish: bool, most_steps: float = math.inf) -> bool:
        """Say whether this rank should take another step, so that all ranks stop together.

        Once the steps last agreed on have been taken, the ranks vote again. They go on if `wish` is
        true on any of them, for at most `most_steps` steps before the next vote.
        """
        if not self._steps_owed:
            self._vote(STEP if wish else STOP, math.ceil(min(self._stride, most_steps)))
        return self._steps_owed > 0

    def note_step(self) -> None:
        """Count off one of the steps that the ranks agreed on."""
        self._steps_owed = max(0, self._steps_owed - 1)

    def gather(self, value: Any = None) -> Generator[None, Any, list[Any]]:
        """Take steps until every rank has called `gather`, and return each rank's `value`."""
        while True:
            if self._steps_owed:
                yield
                continue
            ballots = self._vote(ARRIVED, value)
            if all(vote == ARRIVED for _, vote, _ in ballots):
                return [given for _, _, given in ballots]

    def least(self, value: float) -> float:
        """Return the smallest of all the ranks' values."""
        return min(ballot[2] for ballot in self._exchange(ARRIVED, value))

    def _vote(self, vote: str, value: Any = None) -> list[Any]:
        """Exchange votes with the other ranks, and note how many steps they agreed on."""
        ballots = self._exchange(vote, value)
        self._steps_owed = min(
            (steps for _, rank_vote, steps in ballots if rank_vote == STEP), default=0
        )
        return ballots

    def _exchange(self, vote: str, value: Any) -> list[Any]:
        """Share a vote and a value through rank 0, and return every rank's [rank, vote, value]."""
        my_vote = [self.rank, vote, value]
        self._others = self._others or self._connect()
        if self.rank:
            self._others[0].send(my_vote)
            return _received(self._others[0])
        ballots = sorted([my_vote, *map(_received, self._others)], key=lambda ballot: ballot[0])
        for other in self._others:
            other.send(ballots)
        return ballots

    def _connect(self) -> list[Channel]:
        """Connect rank 0 to all other ranks, or this rank to rank 0."""
        if self.rank == 0:
            return [Channel(self._listener.accept()[0]) for _ in range(self.size - 1)]
        while True:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return [Channel(sockets.connect(self._folder, sockets.TO_RANK_0))]
            time.sleep(0.01)


def _received(channel: Channel) -> Any:
    """Wait for another rank's message, and raise if that rank has ended."""
    message = channel.receive()
    if message is None:
        raise Misuse("Another rank has ended.")
    return message
