"""Use Landlock to have the Linux kernel refuse writes by this process and all that it starts."""

import os
import struct

from slowbook.worker.process import mps
from slowbook_sandbox.inside import kernel

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every processor
_ASK_VERSION, _PATH_BENEATH, _SIGNALS = 1, 1, 2
_WRITE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))


def is_available() -> bool:
    """Say whether the Linux kernel supports Landlock, which can restrict access to files."""
    return _version() > 0


def forbid_writing(but: str) -> bool:
    """Use Landlock to forbid writes except to the folder `but`, devices, /proc and shared memory.

    The files of CUDA's Multi-Process Service stay writable too. Return False if Linux lacks
    Landlock.
    """
    version = _version()
    if not version:
        return False
    changing = _WRITE | _MAKE_AND_REMOVE
    if version >= 2:
        changing |= _REFER
    if version >= 3:
        changing |= _TRUNCATE
    writing = changing & (_WRITE | _TRUNCATE)
    rules = kernel.call("syscall", _CREATE_RULESET, struct.pack("=Q", changing), 8, 0)
    allowed = {but: changing, "/dev/shm": changing, "/dev": writing, "/proc": writing}
    allowed.update(dict.fromkeys(mps.own_files(), writing))
    for path in filter(os.path.exists, allowed):
        folder = os.open(path, kernel.O_PATH)
        rule = struct.pack("=Qi", allowed[path], folder)
        kernel.call("syscall", _ADD_RULE, rules, _PATH_BENEATH, rule, 0)
        os.close(folder)
    _restrict(rules)
    return True


def can_forbid_signals() -> bool:
    """Say whether Landlock can keep a process from signalling others, which needs Linux 6.12."""
    return _version() >= 6


def forbid_signals_to_others() -> None:
    """Keep the job from signalling other processes, as with `pkill python`."""
    if can_forbid_signals():
        _restrict(kernel.call("syscall", _CREATE_RULESET, struct.pack("3Q", 0, 0, _SIGNALS), 24, 0))


def _restrict(rules: int) -> None:
    """Apply a Landlock ruleset to this process."""
    kernel.forgo_new_privileges()
    kernel.call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def _version() -> int:
    """Return the Linux kernel's Landlock version, or 0 if it has no Landlock."""
    try:
        return kernel.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0
