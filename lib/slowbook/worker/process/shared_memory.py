"""Remove what a trial made in /dev/shm, when it had no overlay of its own there."""

import contextlib
import glob
import os
import re
import time
from typing import List

from slowbook.worker.process import scratch

FOLDER = "/dev/shm"
# LLVM's and Intel's OpenMP leave one for each process that does not exit in the usual way.
_REGISTRATION = re.compile(r"__KMP_REGISTERED_LIB_(\d+)_{}".format(os.getuid()))
_began = time.time() - 1


def entry_of(path: str) -> str:
    """Return the name of the file or folder in /dev/shm that holds this path, if one does."""
    return path.split("/")[3] if path.startswith(FOLDER + "/") else ""


def from_a_library(name: str) -> bool:
    """Say whether an entry belongs to OpenMP or CUDA, which must be able to open it."""
    return name.startswith(("__KMP_", "cuda", "nvidia"))


def files_of_cuda() -> List[str]:
    """Return the files through which CUDA's processes share memory, as MPS's do."""
    return glob.glob(FOLDER + "/cuda.shm.*")


def has_others_files() -> bool:
    """Say whether /dev/shm has any entries besides those of OpenMP and CUDA."""
    return os.path.isdir(FOLDER) and not all(map(from_a_library, os.listdir(FOLDER)))


def claim(name: str, trial_folder: str) -> None:
    """Record that a trial is about to create this entry, so that it is removed afterwards."""
    with open(_claims(trial_folder), "ab", buffering=0) as file:
        file.write(b"/" + os.fsencode(name) + b"/")


def is_claimed(name: str, trial_folder: str) -> bool:
    """Say whether this trial created the entry."""
    return b"/" + os.fsencode(name) + b"/" in _claimed(trial_folder)


def remove_claimed(trial_folder: str) -> None:
    """Remove the entries that a trial created."""
    for name in set(os.fsdecode(_claimed(trial_folder)).split("/")) - {"", ".", ".."}:
        try:
            os.unlink(os.path.join(FOLDER, name))
        except IsADirectoryError:
            scratch.remove(os.path.join(FOLDER, name))
        except OSError:
            pass


def remove_registrations(also_of: int = 0) -> None:
    """Remove the OpenMP registration files left by processes that ended since we started."""
    for name in os.listdir(FOLDER) if os.path.isdir(FOLDER) else ():
        match, path = _REGISTRATION.fullmatch(name), os.path.join(FOLDER, name)
        if match and (int(match.group(1)) == also_of or not os.path.exists("/proc/" + match[1])):
            with contextlib.suppress(OSError):
                if os.stat(path).st_ctime > _began:
                    os.unlink(path)


def _claimed(trial_folder: str) -> bytes:
    """Return the contents of a trial's list of claimed entries."""
    with contextlib.suppress(FileNotFoundError), open(_claims(trial_folder), "rb") as file:
        return file.read()
    return b""


def _claims(trial_folder: str) -> str:
    """Return the path of a trial's list of claimed entries."""
    return os.path.join(trial_folder, "shared-memory")
