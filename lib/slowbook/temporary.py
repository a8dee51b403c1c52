"""Give each slowbook process a temporary folder, which is removed however that process ends.

Every process that uses the folder holds a lease: a file lock that Linux releases when its last
holder ends. A clean-up process, the janitor, waits for the lock and then deletes the folder. If the
janitor is killed too, the next slowbook command deletes the folder.
"""

import atexit
import fcntl
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slowbook.worker.process import scratch

PREFIX, LEASE = "slowbook-", "slowbook.lease"
_JANITOR = """
import fcntl, sys
sys.path.append(sys.argv[1])
from slowbook.worker.process import scratch
with open(sys.argv[2] + "/" + sys.argv[3], "r+b") as lease:
    fcntl.flock(lease, fcntl.LOCK_EX)
scratch.remove(sys.argv[2])
"""


@dataclass(frozen=True)
class Folder:
    path: Path
    lease: int  # a process that inherits this descriptor keeps the folder too
    janitor: subprocess.Popen[bytes]

    def remove(self) -> None:
        """Delete the temporary folder, and stop the process that was waiting to clean it up."""
        scratch.remove(str(self.path))
        self.janitor.kill()
        self.janitor.wait()
        os.close(self.lease)


_folders: dict[str, Folder] = {}


def folder(within: str | None = None) -> Folder:
    """Return this process's temporary folder, creating it if needed."""
    within = os.path.realpath(within or tempfile.gettempdir())
    if within in _folders and not _folders[within].path.is_dir():
        _folders.pop(within).remove()
    if within not in _folders:
        _sweep(Path(within))
        _folders[within] = _new(within)
    return _folders[within]


def _new(within: str) -> Folder:
    """Create and lock a temporary folder, and start a process to delete it once it is unlocked."""
    path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=within))
    # Lock the file before it gets its final name, so that `_sweep` never finds it unlocked.
    lease = os.open(path / "new", os.O_RDWR | os.O_CREAT, 0o600)
    with suppress(OSError):  # a cluster's file system may have no locks; `_sweep` then skips it
        fcntl.flock(lease, fcntl.LOCK_EX)
    (path / "new").rename(path / LEASE)
    library = Path(__file__).parent.parent
    command = [sys.executable, "-I", "-S", "-B", "-c", _JANITOR, library, path, LEASE]
    quiet = subprocess.DEVNULL
    janitor = subprocess.Popen(
        list(map(str, command)), stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
    )
    return Folder(path, lease, janitor)


def _sweep(within: Path) -> None:
    """Remove the temporary folders that killed commands have left behind."""
    for path in within.glob(f"{PREFIX}*"):
        with suppress(OSError), (path / LEASE).open("r+b") as lease:
            if path.lstat().st_uid == os.geteuid() and not path.is_symlink():
                fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
                scratch.remove(str(path))


@atexit.register
def _remove_all(owner: int = os.getpid()) -> None:
    """Remove this process's temporary folders at exit. A forked child leaves them alone."""
    while _folders and os.getpid() == owner:
        _folders.popitem()[1].remove()
