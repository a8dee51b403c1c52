"""Collect what a trial prints, without slowing the trial down."""

import fcntl
import os
from contextlib import suppress

KEPT_BYTES = 4 << 20
PIPE_BYTES = 1 << 20


class OutputPipe:
    """A pipe for a trial's output, which keeps the last few megabytes.

    A reader that wakes for every write takes a core from the job, so that one `print` costs more
    than a millisecond. So the pipe is made large, and read a few times a second. It is waited on
    only if it could fill up between those reads.
    """

    def __init__(self) -> None:
        self.data = bytearray()
        self.read_end, self.write_end = os.pipe()
        os.set_blocking(self.read_end, False)
        self.could_fill_up = True
        with suppress(AttributeError, OSError):  # only Linux can enlarge a pipe, up to a limit
            fcntl.fcntl(self.read_end, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            self.could_fill_up = False

    def read(self) -> None:
        """Append the trial's pending output to `data`, without blocking."""
        try:
            data = os.read(self.read_end, PIPE_BYTES)
        except BlockingIOError:
            return
        self.data += data
        del self.data[:-KEPT_BYTES]
        if not data:  # every writer has closed it
            self.could_fill_up = False
        elif len(data) > PIPE_BYTES // 4:
            self.could_fill_up = True
