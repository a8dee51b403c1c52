"""End the processes that trials leave behind, daemons included."""

import contextlib
import ctypes
import os
import signal
from typing import Iterator

_SET_CHILD_SUBREAPER = 36
# torch_shm_manager removes its clients' shared memory when they end, and then exits by itself.
_SPARED = "(torch_shm_manag"


def adopt() -> None:
    """Make this process the parent of any descendant whose own parent ends."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_all() -> None:
    """Kill every child of this process. Call it only when no trial is alive."""
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            children = list(_children())
            if not children:
                return
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)  # by now, its own children are ours


def _children() -> Iterator[int]:
    """Yield the ids of the child processes that we may kill. torch_shm_manager is spared."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open("/proc/" + pid + "/stat", "rb") as file:
            name, _, fields = file.read().decode(errors="replace").rpartition(")")
            if fields and int(fields.split()[1]) == os.getpid() and _SPARED not in name:
                os.kill(int(pid), 0)  # skip a process that now belongs to another user
                yield int(pid)
