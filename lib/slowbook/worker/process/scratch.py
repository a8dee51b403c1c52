"""Temporary folders: one for the whole command, and within it one for each trial."""

import contextlib
import os
import shutil

from slowbook.worker.process import identity

OWN_VARIABLES = "SLOWBOOK_"
VARIABLE, TRIAL_VARIABLE = "SLOWBOOK_SCRATCH", "SLOWBOOK_TRIAL"
_inherited = dict(os.environ)  # a job may clear its environment variables


def command_folder() -> str:
    """Return the temporary folder that all the trials of one slowbook command share."""
    return _inherited[VARIABLE]


def begin_trial() -> None:
    """Create this trial's temporary folder, and put its path in an environment variable.

    The job's other processes find the folder through that variable.
    """
    _inherited.update(os.environ)
    os.environ[TRIAL_VARIABLE] = _inherited[TRIAL_VARIABLE] = folder()


def trial_folder() -> str:
    """Return the temporary folder of the trial's first process, shared by its ranks and workers."""
    return _inherited.get(TRIAL_VARIABLE) or folder()


def folder() -> str:
    """Create and return the temporary folder of this trial, or of this rank.

    The parent process removes the folder, however the trial ends.
    """
    path = of_trial(identity.pid())
    os.makedirs(path, exist_ok=True)
    return path


def of_trial(pid: int) -> str:
    """Return the path of the temporary folder for the trial with this process id."""
    return os.path.join(command_folder(), str(pid))


def remove(path: str) -> None:
    """Remove a folder tree, even if a script or the Linux kernel made its subfolders unwritable."""
    for parent, folders, _ in os.walk(path):
        for subfolder in (os.path.join(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not os.path.islink(subfolder):
                    os.chmod(subfolder, 0o700)
    shutil.rmtree(path, ignore_errors=True)
