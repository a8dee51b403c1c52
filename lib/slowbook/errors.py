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
    """Something asked for cannot be done as written. Nothing was measured."""


class Unavailable(SlowbookError):
    """An environment could not be built on this machine."""


class WorkloadError(SlowbookError):
    """The code under test raised, exited or hung."""

    def __init__(self, message: str, *, crowded: bool = False) -> None:
        super().__init__(message)
        # Out of memory, or locked out of the GPU: it might have run if it had been alone.
        self.crowded = crowded


class SendingRefused(WorkloadError):
    """The job tried to send something, before enough of it had been measured."""


class OutOfTime(SlowbookError):
    """The budget has no room for an exploratory experiment. `run.explore` catches this."""


class Unmeasured(SlowbookError):
    """What differs between two arms did not run, so their times would say nothing about it."""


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
    """Return a message if this temporary folder's disk is full, or an empty string."""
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
    """Return sentences that suggest the closest choice and list them all."""
    choices = list(choices)
    closest = difflib.get_close_matches(word, choices, n=1, cutoff=0)
    if not closest:
        return "There are none to choose from."
    return f"Did you mean {closest[0]}? The choices are {', '.join(choices)}."
