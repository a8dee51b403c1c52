"""The cache of Python environments. Each is built once, under a lock, and is complete or absent."""

import ctypes
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from slowbook.errors import BadInput, Unavailable, nearest
from slowbook.worker.process.parent import signal_group

INSTALL_PATIENCE_SECONDS = 3600
READY = "slowbook-ready"
Recipe = list[list[str]]  # commands, the last of which checks the result

_SET_PARENT_DEATH_SIGNAL = 1
_in_use: dict[Path, IO[str]] = {}  # shared locks, held until this process ends


def folder() -> Path:
    """Return the folder that holds the cached Python environments."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slowbook"
    return Path(os.environ.get("SLOWBOOK_CACHE") or default).absolute() / "environments"


def names() -> list[str]:
    """Return the names of the cached Python environments."""
    return sorted(path.name for path in folder().glob("*/"))


def is_complete(name: str) -> bool:
    """Say whether a cached Python environment has finished building."""
    return (folder() / name / READY).exists() and (folder() / name / "bin/python").exists()


def python(name: str, recipes: Callable[[Path], list[Recipe]], say: Callable[[str], None]) -> str:
    """Return the path of a cached environment's Python, building the environment if needed.

    `recipes` gives alternative lists of install commands, which are tried until one works.
    """
    prefix = folder() / name
    with suppress(OSError):  # a read-only cache can still be used, and cannot be removed
        if prefix not in _in_use:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            _in_use[prefix] = open(f"{prefix}.use", "a")  # noqa: SIM115
            fcntl.flock(_in_use[prefix], fcntl.LOCK_SH)
    if not is_complete(name):
        if os.environ.get("SLOWBOOK_OFFLINE"):
            raise Unavailable("It is not cached, and SLOWBOOK_OFFLINE forbids installing.")
        try:
            say("building its environment, once")
            with open(f"{prefix}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not is_complete(name):
                    _build(prefix, recipes(prefix), lock.fileno())
        except OSError as error:
            raise Unavailable(
                f"Cannot build an environment in {prefix.parent}: {error.strerror}. "
                "Set SLOWBOOK_CACHE to a folder with room."
            ) from error
    return str(prefix / "bin/python")


def disk_bytes(*chosen: str) -> int:
    """Return the disk space of the named cached environments, counting hard-linked files once."""
    files = {}
    for name in chosen:
        for parent, _, listed in os.walk(folder() / name):
            for file in listed:
                with suppress(OSError):
                    status = os.lstat(os.path.join(parent, file))
                    files[status.st_ino] = status.st_blocks * 512
    return sum(files.values())


def remove(chosen: Sequence[str]) -> None:
    """Delete the named environments from the cache. If any is unknown or in use, delete none."""
    with ExitStack() as locks:
        for name in dict.fromkeys(chosen):
            if name not in names():
                raise BadInput(f"There is no environment {name}. {nearest(name, names())}")
            try:
                lock = locks.enter_context(open(folder() / f"{name}.use", "a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadInput(
                    f"{name} is in use. Let that command end, or shut its kernel down. "
                    "Nothing was removed."
                ) from None
        for name in dict.fromkeys(chosen):
            (folder() / name / READY).unlink(missing_ok=True)  # first, in case we are stopped
            shutil.rmtree(folder() / name)


def run(command: list[str], lock: int | None = None) -> str:
    """Run an installer's command and return its standard output. Raise Unavailable if it fails."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
            pass_fds=[] if lock is None else [lock],  # the installer holds the lock too
            preexec_fn=_die_with_us(),
        )
    except OSError as error:
        raise Unavailable(f"{command[0]}: {error.strerror}") from error
    with process:
        try:
            output, errors = process.communicate(timeout=INSTALL_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise Unavailable("The installer did not finish in an hour.") from error
        finally:
            if process.poll() is None:
                signal_group(process.pid, signal.SIGKILL)
    if process.returncode:
        # An index's address may hold a password, and this text goes into a report.
        printed = re.sub(r"\w+://\S+", "<address>", output + errors)
        raise Unavailable("\n".join(printed.strip().splitlines()[-6:])[-600:])
    return output


def _die_with_us() -> Callable[[], None] | None:
    """Return a `preexec_fn` that has the child killed when this process ends."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _build(prefix: Path, recipes: list[Recipe], lock: int) -> None:
    """Build a Python environment at `prefix`, trying each list of commands until one works."""
    # An environment cannot be moved into place, so a marker file says when it is complete.
    failure = ""
    for recipe in recipes:
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            for command in recipe:
                run(command, lock)
            (prefix / READY).touch()
            return
        except Unavailable as error:
            failure = str(error)
        finally:
            if not (prefix / READY).exists():
                shutil.rmtree(prefix, ignore_errors=True)
    raise Unavailable(f"The last attempt ended:\n{failure}")
