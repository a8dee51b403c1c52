"""Tell the process and thread that train from others, such as a loader's, that share our hooks."""

import multiprocessing
import os
import threading

_own = [os.getpid(), threading.get_ident()]


def claim() -> None:
    """Make this process and this thread the ones that train."""
    _own[:] = os.getpid(), threading.get_ident()


def pid() -> int:
    return _own[0]


def is_a_fork() -> bool:
    return os.getpid() != _own[0]


def is_a_worker() -> bool:
    """Say whether this is a loader's or a pool's process, which never comes to be the job."""
    return is_a_fork() and multiprocessing.current_process().daemon


def is_the_loop() -> bool:
    return threading.get_ident() == _own[1] and not is_a_fork()
