"""Remove the files that a trial created in /dev/shm, if it had no private overlay there."""

import contextlib
import glob
import os
import re
import time
from typing import List

from slowbook.worker.process import scratch

FOLDER = "/dev/shm"
# LLVM's and Intel's OpenMP leave such a file for each process that does not exit normally.
_REGISTRATION = re.compile(r"__KMP_REGISTERED_LIB_(\d+)_{}".format(os.getuid()))
_began = time.time() - 1


def entry_of(path: str) -> str:
    """Return the name of the file or folder in /dev/shm that holds this path, if one does."""
    return path.split("/")[3] if path.startswith(FOLDER + "/") else ""


def from_a_library(name: str) -> bool:
    """Say whether a file in /dev/shm belongs to OpenMP or CUDA, which must be able to open it."""
    return name.startswith(("__KMP_", "cuda", "nvidia"))


def files_of_cuda() -> List[str]:
    """Return CUDA's shared memory files in /dev/shm, which its Multi-Process Service uses."""
    return glob.glob(FOLDER + "/cuda.shm.*")


def has_others_files() -> bool:
    """Say whether /dev/shm has any entries besides those of OpenMP and CUDA."""
    return os.path.isdir(FOLDER) and not all(map(from_a_library, os.listdir(FOLDER)))


def claim(name: str, trial_folder: str) -> None:
    """Record that a trial is about to create `name` in /dev/shm, so that it is removed later."""
    with open(_claims(trial_folder), "ab", buffering=0) as file:
        file.write(b"/" + os.fsencode(name) + b"/")


def is_claimed(name: str, trial_folder: str) -> bool:
    """Say whether the trial that owns `trial_folder` has recorded creating `name` in /dev/shm."""
    return b"/" + os.fsencode(name) + b"/" in _claimed(trial_folder)


def remove_claimed(trial_folder: str) -> None:
    """Remove the files and folders that a trial recorded creating in /dev/shm."""
    for name in set(os.fsdecode(_claimed(trial_folder)).split("/")) - {"", ".", ".."}:
        try:
            os.unlink(os.path.join(FOLDER, name))
        except IsADirectoryError:
            scratch.remove(os.path.join(FOLDER, name))
        except OSError:
            pass


def remove_registrations(also_of: int = 0) -> None:
    """Remove the OpenMP registration files that ended processes have left in /dev/shm.

    Only files newer than this process are removed. `also_of` is the id of a live process whose file
    is removed too.
    """
    for name in os.listdir(FOLDER) if os.path.isdir(FOLDER) else ():
        match, path = _REGISTRATION.fullmatch(name), os.path.join(FOLDER, name)
        if match and (int(match.group(1)) == also_of or not os.path.exists("/proc/" + match[1])):
            with contextlib.suppress(OSError):
                if os.stat(path).st_ctime > _began:
                    os.unlink(path)


def _claimed(trial_folder: str) -> bytes:
    """Return the contents of the file that lists what a trial created in /dev/shm."""
    with contextlib.suppress(FileNotFoundError), open(_claims(trial_folder), "rb") as file:
        return file.read()
    return b""


def _claims(trial_folder: str) -> str:
    """Return the path of the file that lists what a trial created in /dev/shm."""
    return os.path.join(trial_folder, "shared-memory")
