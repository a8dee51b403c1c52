"""Tell the training process and thread from others that share our hooks, such as a loader's."""

import multiprocessing
import os
import threading

_own = [os.getpid(), threading.get_ident()]


def claim() -> None:
    """Record the current process and thread as the ones that run the training loop."""
    _own[:] = os.getpid(), threading.get_ident()


def pid() -> int:
    """Return the id of the process that runs the training loop."""
    return _own[0]


def is_a_fork() -> bool:
    """Say whether this process is a fork of the one that runs the training loop."""
    return os.getpid() != _own[0]


def is_a_worker() -> bool:
    """Say whether this process is a DataLoader's or a pool's worker, which never trains."""
    return is_a_fork() and multiprocessing.current_process().daemon


def is_training_thread() -> bool:
    """Say whether this is the thread and process that run the training loop."""
    return threading.get_ident() == _own[1] and not is_a_fork()
