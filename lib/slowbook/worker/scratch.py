"""A trial's own temporary folder. Its parent removes it, however the trial ends."""

import glob
import os
import shutil
import tempfile
from typing import List

_made: List[str] = []


def folder() -> str:
    if not _made:
        _made.append(os.path.realpath(tempfile.mkdtemp(prefix=_prefix(os.getppid(), os.getpid()))))
    return _made[0]


def remove_for(trial_pid: int) -> None:
    prefix = os.path.join(tempfile.gettempdir(), _prefix(os.getpid(), trial_pid))
    for path in glob.glob(glob.escape(prefix) + "*"):
        shutil.rmtree(path, ignore_errors=True)


def _prefix(parent_pid: int, trial_pid: int) -> str:
    return "slowbook-{}-{}-".format(parent_pid, trial_pid)
