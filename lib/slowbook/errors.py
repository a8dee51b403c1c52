"""The errors that slowbook raises on purpose. Each says what is wrong, and what to do."""

import difflib
import errno
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress

LEAST_ROOM_BYTES = 256 << 10


class SlowbookError(Exception):
    def _render_traceback_(self) -> list[str]:
        """Have IPython show only the message, without a traceback."""
        # Jupyter shows this in place of the library's frames, which would bury the message.
        return [f"{type(self).__name__}: {self}"]


class BadInput(SlowbookError):
    """The user's request cannot be carried out as written. Nothing was measured."""


class Unavailable(SlowbookError):
    """A Python environment could not be built on this machine."""


class WorkloadError(SlowbookError):
    """The code under test raised, exited or hung."""

    def __init__(self, message: str, *, crowded: bool = False) -> None:
        super().__init__(message)
        # True if the job ran out of memory or was locked out of the GPU. It might run by itself.
        self.crowded = crowded


class SendingRefused(WorkloadError):
    """The sandbox blocked the job from sending data, before enough of the job was measured."""


class OutOfTime(SlowbookError):
    """The time budget is too short for an optional experiment. `run.explore` catches this."""


class Unmeasured(SlowbookError):
    """The code that differs between two variants never ran, so their times say nothing about it."""


def is_linux() -> bool:
    """Say whether this system is Linux."""
    return sys.platform == "linux" and hasattr(signal, "SIGRTMIN")


def require_linux(what: str) -> None:
    """Raise BadInput on any system but Linux. `what` names the feature that needs it."""
    if not is_linux():
        raise BadInput(
            f"{what} needs Linux, or WSL 2 on Windows. On this system, slowbook can read a "
            "profiler's trace, list the notebooks, and report stored runs."
        )


def describe_error(error: BaseException) -> str:
    """Return a one-line message for an error, with advice if the disk is full."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return f"{error.strerror}. Make room, or name other folders with --runs and --reports."
    return str(error) if isinstance(error, SlowbookError) else f"{type(error).__name__}: {error}"


def last_line(error: Exception) -> str:
    """Return the one line of an error's message that best says what went wrong."""
    first, *rest = str(error).splitlines()
    has_traceback = "Traceback (most recent call last):" in rest
    return rest[-1] if has_traceback or (rest and rest[-1].startswith("slowbook's own")) else first


def lack_of_temporary_room(folder: str) -> str:
    """Return an error message if a temporary folder's disk is full, or else an empty string."""
    with suppress(OSError):
        room = os.statvfs(folder)
        if room.f_blocks and room.f_bavail * room.f_frsize < LEAST_ROOM_BYTES:
            temporary = folder.rpartition("/slowbook-")[0]
            return (
                f"There is no space left in the temporary folder, {temporary}, where a script's "
                "checkpoints go. Set TMPDIR to a folder with more room."
            )
    return ""


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" message with the choice closest to `word`, and all the choices."""
    choices = list(choices)
    closest = difflib.get_close_matches(word, choices, n=1, cutoff=0)
    if not closest:
        return "There are none to choose from."
    return f"Did you mean {closest[0]}? The choices are {', '.join(choices)}."
