"""Refuse what Landlock cannot: changes to a file's permissions, times or size, and to /dev/shm."""

import errno
import os
import re

from slowbook.worker.process import shared_memory
from slowbook_sandbox.inside import seccomp
from slowbook_sandbox.supervisor.paused import PausedCall

_DO_NOT_FOLLOW = 0x100


def judge(call: PausedCall, trial_folder: str, protects: bool) -> int:
    """Return 0 to allow a paused system call that changes files, or an errno to refuse it.

    New entries in /dev/shm are recorded, so that they are removed later.
    """
    for path in (_path(call, operand) for operand in call.kind.files):
        entry = shared_memory.entry_of(path)
        if path.startswith(os.path.dirname(trial_folder) + "/") or not path.startswith("/"):
            continue
        if not entry:
            is_a_file = not path.startswith(("/dev/", "/proc/", "/memfd:"))
            if protects and is_a_file and call.kind in seccomp.ALTERING:
                return errno.EPERM
        elif not os.path.lexists(f"{shared_memory.FOLDER}/{entry}"):
            if _makes(call):
                shared_memory.claim(entry, trial_folder)
        elif protects and not _is_the_jobs(entry, trial_folder):
            return errno.EEXIST if _must_be_new(call) and os.path.lexists(path) else errno.EACCES
    return 0


def _path(call: PausedCall, operand: seccomp.Operand) -> str:
    """Return the resolved path of a file that a paused system call's arguments name."""
    path = "" if operand.path is None else call.path(operand.path)
    path = re.sub(r"^/(proc/(thread-)?self|dev(?=/fd/))", f"/proc/{call.pid}", path)
    if not path.startswith("/"):
        folder = os.readlink(call.descriptor(operand.folder))
        if not path:
            return folder
        path = f"{folder}/{path}"
    flags = 0 if operand.flags is None else call.arguments[operand.flags]
    if operand.follows_links and not flags & _DO_NOT_FOLLOW:
        return os.path.realpath(path)
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _is_the_jobs(entry: str, trial_folder: str) -> bool:
    """Say whether an entry of /dev/shm was created by the job, or belongs to OpenMP or CUDA."""
    return shared_memory.from_a_library(entry) or shared_memory.is_claimed(entry, trial_folder)


def _open_flags(call: PausedCall) -> int | None:
    """Return the flags of a paused `open` or `openat`, or None for any other system call."""
    return {"open": call.arguments[1], "openat": call.arguments[2]}.get(call.kind.name)


def _makes(call: PausedCall) -> bool:
    """Say whether a paused system call would create the file or folder that it names."""
    flags = _open_flags(call)
    return call.kind in seccomp.MAKING and (flags is None or bool(flags & os.O_CREAT))


def _must_be_new(call: PausedCall) -> bool:
    """Say whether a paused system call needs a new path: `mkdir`, or `open` with O_EXCL."""
    return call.kind.name.startswith("mkdir") or bool((_open_flags(call) or 0) & os.O_EXCL)
