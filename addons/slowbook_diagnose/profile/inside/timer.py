"""A timer of our own, which leaves SIGALRM and `signal.setitimer` to the job."""

import ctypes
import signal
import time
from collections.abc import Callable
from typing import Any

# Nothing else uses it, and a process that has no handler for it ignores it.
SIGNAL = signal.SIGURG


class Timer:
    """A POSIX timer that calls a handler.

    Create it in the main thread. A fork does not inherit it.
    """

    def __init__(self, handler: Callable[[int, Any], None]) -> None:
        self._earlier = signal.signal(SIGNAL, handler)
        signal.siginterrupt(SIGNAL, False)  # native code may not expect to be interrupted
        self._library, self._id = ctypes.PyDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, SIGNAL)  # a sigevent, whose signal follows eight bytes
        if self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "no timer could be made")

    def ring_in(self, seconds: float) -> None:
        """Set the timer to call its handler once, after `seconds`."""
        once = (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9))
        self._library.timer_settime(self._id, 0, once, None)

    def close(self) -> None:
        """Delete the timer, and restore the signal's earlier handler."""
        self._library.timer_delete(self._id)
        signal.signal(SIGNAL, self._earlier or signal.SIG_DFL)
