"""Temporary folders: one for the whole command, and within it one for each trial."""

import contextlib
import os
import shutil

from . import identity

VARIABLE = "SLOWBOOK_SCRATCH"


def command_folder() -> str:
    return os.environ[VARIABLE]


def folder() -> str:
    """Return this trial's folder. Its parent removes it, however the trial ends."""
    path = of_trial(identity.pid())
    os.makedirs(path, exist_ok=True)
    return path


def of_trial(pid: int) -> str:
    return os.path.join(command_folder(), str(pid))


def remove(path: str) -> None:
    """Remove a tree, though a script or the kernel may have made its folders unwritable."""
    for parent, folders, _ in os.walk(path):
        for each in (os.path.join(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not os.path.islink(each):
                    os.chmod(each, 0o700)
    shutil.rmtree(path, ignore_errors=True)
