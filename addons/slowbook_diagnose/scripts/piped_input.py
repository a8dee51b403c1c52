"""A job is started many times, so it cannot be given what was piped to slowbook."""

import fcntl
import os
import select
import stat
import termios
from contextlib import suppress

VARIABLE = "SLOWBOOK_PIPED"  # how a command tells its kernel
REFUSAL = (
    "The job reads standard input, and slowbook cannot pass that on, since it starts the job many "
    "times. Save the input in a file, and have the job read that. If the job needs no input, add "
    "`< /dev/null` to the command."
)


def is_given() -> bool:
    if VARIABLE in os.environ:
        return bool(os.environ[VARIABLE])
    with suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISFIFO(status.st_mode):  # unless it is closed and empty
            return bool(_waiting(0)) or not select.select([0], [], [], 0)[0]
        return stat.S_ISREG(status.st_mode) and status.st_size > 0
    return False


class StandardInput:
    """A trial's. If input was piped to us, it holds one byte, which shows that it has been read."""

    def __init__(self) -> None:
        self._is_watched = is_given()
        if self._is_watched:
            self.descriptor, writing = os.pipe()
            os.write(writing, b"\n")
            os.close(writing)
        else:
            self.descriptor = os.open(os.devnull, os.O_RDONLY)

    @property
    def was_read(self) -> bool:
        return self._is_watched and not _waiting(self.descriptor)


def _waiting(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), "little")
