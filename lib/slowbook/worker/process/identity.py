"""Tell the job's own process from its forks, such as a loader's workers, which share its hooks."""

import os

_own = [os.getpid()]


def claim() -> None:
    """Make this process the job's: a trial's fork, or a rank that was forked from one."""
    _own[0] = os.getpid()


def pid() -> int:
    return _own[0]


def is_a_fork() -> bool:
    return os.getpid() != _own[0]
