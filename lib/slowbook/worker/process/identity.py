"""Tell the process and thread that train from others, such as a loader's, that share our hooks."""

import multiprocessing
import os
import threading

_own = [os.getpid(), threading.get_ident()]


def claim() -> None:
    """Make this process and this thread the ones that train."""
    _own[:] = os.getpid(), threading.get_ident()


def pid() -> int:
    """Return the id of the process that trains."""
    return _own[0]


def is_a_fork() -> bool:
    """Say whether this process is a fork of the one that trains."""
    return os.getpid() != _own[0]


def is_a_worker() -> bool:
    """Say whether this is a loader's or a pool's process, which never comes to be the job."""
    return is_a_fork() and multiprocessing.current_process().daemon


def is_training_thread() -> bool:
    """Say whether this is the thread and process that run the training loop."""
    return threading.get_ident() == _own[1] and not is_a_fork()
