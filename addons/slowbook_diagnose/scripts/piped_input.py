"""Refuse a job that reads piped input, which cannot be replayed for each of its many launches."""

import fcntl
import os
import select
import stat
import termios
from contextlib import suppress

from slowbook.errors import BadInput
from slowbook.measure.processes import Observer

VARIABLE = "SLOWBOOK_PIPED"  # tells the command's Jupyter kernels whether input was piped
REFUSAL = (
    "The job reads standard input, and slowbook cannot pass that on, since it starts the job many "
    "times. Save the input in a file, and have the job read that. If the job needs no input, add "
    "`< /dev/null` to the command."
)


def is_given() -> bool:
    """Say whether input was piped or redirected to slowbook."""
    if VARIABLE in os.environ:
        return bool(os.environ[VARIABLE])
    with suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISFIFO(status.st_mode):  # unless it is closed and empty
            return bool(_waiting(0)) or not select.select([0], [], [], 0)[0]
        return stat.S_ISREG(status.st_mode) and status.st_size > 0
    return False


def tell_the_kernels(*_: object) -> None:
    """Record in the environment whether this command's standard input is piped.

    The Jupyter kernels that the command starts do not inherit that input, so they cannot tell.
    """
    os.environ[VARIABLE] = "1" if is_given() else ""


class InputObserver(Observer):
    """Refuses a job that reads standard input, if input was piped to slowbook.

    The job is given a pipe that holds one byte. If the pipe becomes empty, the job has read it.
    """

    def __init__(self) -> None:
        if is_given():
            self.standard_input, writing = os.pipe()
            os.write(writing, b"\n")
            os.close(writing)

    def on_message(self) -> None:
        """Raise BadInput if the job has read its standard input."""
        if self.standard_input and not _waiting(self.standard_input):
            raise BadInput(REFUSAL)

    def close(self) -> None:
        """Close the pipe that stands in for the job's standard input."""
        if self.standard_input:
            os.close(self.standard_input)


def _waiting(descriptor: int) -> int:
    """Return how many bytes are waiting in a pipe."""
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), "little")
