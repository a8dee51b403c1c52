"""Let only one slowbook run at a time use a GPU or a CPU core, among all users of a machine."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from slowbook.measure import machine

SLOT_BYTES = 200  # each core has a part of the lock file, which names the run that holds it


@contextmanager
def hold(device: str, what: str, say: Callable[[str], None]) -> Iterator[None]:
    """Wait until no other slowbook run is using the device, and lock it during the block.

    `what` names this run to any others that wait, and `say` shows a message to the user. The lock
    is also released if this process ends.
    """
    with ExitStack() as stack:
        try:
            lock = _open(_path(device))
        except OSError as error:
            say(f"Cannot check for another slowbook: {error}. Set SLOWBOOK_LOCKS to a folder")
        else:
            stack.callback(os.close, lock)
            has_waited = False
            # In order, so that two runs never wait for each other.
            for slot in sorted(machine.allowed_cores()) if device == "cpu" else [0]:
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, SLOT_BYTES, slot * SLOT_BYTES)
                except (BlockingIOError, PermissionError):
                    if not has_waited:
                        say(f"Waiting for {device}, which is in use by {_holder(lock, slot)}")
                    has_waited = True
                    fcntl.lockf(lock, fcntl.LOCK_EX, SLOT_BYTES, slot * SLOT_BYTES)
                with suppress(OSError):
                    name = f"{what} (process {os.getpid()}, user {psutil.Process().username()})"
                    os.pwrite(lock, name.encode()[:SLOT_BYTES].ljust(SLOT_BYTES), slot * SLOT_BYTES)
        yield


def _holder(lock: int, slot: int) -> str:
    """Return the run, process and user that hold one core's or GPU's part of a lock file."""
    holder = os.pread(lock, SLOT_BYTES, slot * SLOT_BYTES).decode(errors="replace")
    return "".join(filter(str.isprintable, holder)).strip() or "another slowbook"


def _path(device: str) -> Path:
    """Return the path of a device's lock file."""
    if device == "cpu":
        name = "cpu"
    else:
        index, visible = int(device.partition(":")[2] or 0), os.getenv("CUDA_VISIBLE_DEVICES")
        name = f"gpu {(visible.split(',')[index:] or [str(index)])[0] if visible else index}"
        if "SLURM_JOB_ID" in os.environ:  # each job may know its own card as number 0
            name += str(machine.allowed_cores())
    # Not TMPDIR, which differs from user to user.
    folder = Path(os.environ.get("SLOWBOOK_LOCKS") or "/tmp")
    return folder / f"slowbook-{device[:4]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}.lock"


def _open(path: Path) -> int:
    """Open or create a lock file that every user can write."""
    # Linux refuses O_CREAT on another user's file in /tmp, even one that anyone may write.
    with suppress(FileExistsError):
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(lock, 0o666)
        return lock
    lock = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    if os.fstat(lock).st_nlink > 1:
        os.close(lock)
        raise OSError(f"{path} is a link to another file")
    return lock
