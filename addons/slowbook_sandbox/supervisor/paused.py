"""Read and answer the system calls that Linux has paused. See `man 2 seccomp_unotify`."""

import fcntl
import os
import struct
from dataclasses import dataclass
from functools import cache

from slowbook_sandbox.inside import seccomp

_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_RESTART_AFTER_SIGNAL = 513  # the kernel's ERESTARTNOINTR
LONGEST_PATH = 4096


@dataclass(frozen=True)
class PausedCall:
    identity: int
    pid: int  # of the thread
    kind: seccomp.Syscall
    arguments: list[int]

    def read(self, address: int, size: int) -> bytes:
        """Read bytes from the memory of the process that made the paused system call."""
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def path(self, argument: int) -> str:
        """Return the path string that the system call's argument at index `argument` points to."""
        address = self.arguments[argument]
        return os.fsdecode(self.read(address, LONGEST_PATH).partition(b"\0")[0]) if address else ""

    def descriptor(self, argument: int | None) -> str:
        """Return the /proc link for the file descriptor in one of the system call's arguments.

        If `argument` is None or holds AT_FDCWD, return the link to the process's working folder.
        """
        number = -1 if argument is None else self.arguments[argument] & 0xFFFFFFFF
        return f"/proc/{self.pid}/" + (f"fd/{number}" if 0 <= number < 1 << 31 else "cwd")


def can_read(pid: int) -> bool:
    """Say whether this process may read the memory of process `pid`."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def receive(listener: int) -> PausedCall:
    """Receive the next paused system call."""
    notice = bytearray(_NOTICE.size)
    fcntl.ioctl(listener, _RECEIVE, notice)
    identity, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
    return PausedCall(identity, pid, _kinds()[number], arguments)


def answer(listener: int, call: PausedCall, error: int) -> None:
    """Make a paused system call fail with the errno `error`, or let it continue if `error` is 0."""
    fcntl.ioctl(listener, _SEND, _ANSWER.pack(call.identity, 0, -error, 0 if error else _GO_ON))


def repeat(listener: int, call: PausedCall) -> None:
    """Let the thread of a paused system call handle its pending signal, and repeat the call."""
    answer(listener, call, _RESTART_AFTER_SIGNAL)


@cache
def _kinds() -> dict[int, seccomp.Syscall]:
    """Return the system calls that can be paused, by number."""
    return seccomp.by_number(seccomp.SENDING + seccomp.MAKING + seccomp.REMOVING + seccomp.ALTERING)
