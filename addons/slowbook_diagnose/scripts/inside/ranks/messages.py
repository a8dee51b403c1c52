"""What a script and its ranks say to each other, and to slowbook."""

from typing import NamedTuple

from slowbook_sandbox.inside.messages import SharedSandbox


class RankLaunch(NamedTuple):
    """What every rank needs to know about the job's launch."""

    size: int
    folder: str  # the trial's temporary folder
    port: int
    sandbox: SharedSandbox


class Joined(NamedTuple):
    rank: int
    size: int
    pid: int


class Left(NamedTuple):
    """A spawned process has ended with no step, so it was only a helper."""
