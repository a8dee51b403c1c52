"""Keep a job from changing any file or service. See docs/safety.md."""

import contextlib
import os
import re
import tempfile
import time
from typing import Any, Callable, List

from slowbook.worker.process import imports, scratch, shared_memory
from slowbook.worker.process.failures import BadSetting
from slowbook.worker.process.job import NoSandbox
from slowbook_sandbox.inside import caches, client, compat, connections, landlock, redirect, seccomp
from slowbook_sandbox.inside.messages import SharedSandbox
from slowbook_sandbox.inside.overlay import Overlay
from slowbook_sandbox.inside.shadow_tree import ROOT_VARIABLE, ShadowTree

LEVELS = COPY_ON_WRITE, LANDLOCK, PYTHON = "copy-on-write", "landlock", "python"
VARIABLE, AT_START_VARIABLE = "SLOWBOOK_GUARD", "SLOWBOOK_AT_START"
NOT_CHOSEN = (
    "This kernel cannot protect your files and services: it lacks seccomp, or both mounts and "
    "Landlock. slowbook starts your code many times and stops it early, and here only what it "
    "does through Python would be caught. Another program or a native library could overwrite a "
    "checkpoint, or upload one. To accept that, back up your files and set SLOWBOOK_GUARD=python."
)


class Sandbox(NoSandbox):
    """Keeps this process and its children from changing the user's files, until they exit.

    The process must still have only one thread. `hints` are texts, such as the script's arguments,
    that may contain paths where the script will write.
    """

    def __init__(self, hints: List[str]) -> None:
        start, temporary = os.getcwd(), tempfile.gettempdir()
        self._began, self._caches = time.time(), caches.folders()
        self._files: Any = None
        self.level: str
        allowed = _allowed_levels()
        if COPY_ON_WRITE in allowed:
            self._files = Overlay.enter(_likely_places(hints) + self._caches)
            self.level = COPY_ON_WRITE
        if not self._files:
            caches.relocate()
            self._files = ShadowTree.create(scratch.folder())
            held = LANDLOCK in allowed and landlock.forbid_writing(but=scratch.command_folder())
            self.level = LANDLOCK if held else PYTHON
            os.environ[redirect.ALONE_VARIABLE] = "" if held else "1"
            redirect.install(self._files)
            # Native code, such as a compiler, needs a temporary folder that it can write to.
            os.environ["TMPDIR"] = tempfile.tempdir = self._files.own_folder(temporary)
        os.chdir(start)
        caches.restore()
        compat.install(self._began)
        startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))

    def start_supervision(self, allow_network: bool) -> None:
        """Restrict the job's network connections, signals and use of shared memory.

        Where possible, the system calls are paused for a supervisor in slowbook's process to judge.
        """
        if self.level != PYTHON:
            landlock.forbid_signals_to_others()
        calls = [] if allow_network else list(seccomp.SENDING)
        if self.level != COPY_ON_WRITE:
            calls += seccomp.MAKING
        if self.level == LANDLOCK:
            # A DataLoader removes a file for each tensor, so that is paused only if it could harm.
            calls += seccomp.ALTERING
            calls += seccomp.REMOVING if shared_memory.has_others_files() else []
        if not allow_network:  # first, since the supervisor is reached by a connection too
            connections.install(connections.PYTHON_ALONE)
        if calls and client.can_pause(self.level == LANDLOCK):
            with contextlib.suppress(OSError):
                listener = seccomp.hold(calls)
                connections.note(connections.HELD)
                client.hand_over(listener, self.level == LANDLOCK)
        if connections.how() == connections.PYTHON_ALONE and self.level != PYTHON:
            seccomp.refuse(seccomp.SENDING)
            connections.note(connections.KERNEL_REFUSES)
        _complete(self._files)

    def for_ranks(self) -> SharedSandbox:
        """Return what the job's ranks need to share this sandbox."""
        changes = {folder: self._files.changes_in(folder) for folder in self._caches}
        return SharedSandbox(self.level, self._began, changes)

    def keep_caches(self) -> None:
        """Keep what the job has downloaded or compiled, for later trials."""
        for folder in self._caches:
            caches.keep(folder, self._files.changes_in(folder))


def join() -> None:
    """Apply the sandbox's Python hooks in a Python that the job has started."""
    if connections.how():
        connections.install(connections.how())
    shadow = ShadowTree(os.environ[ROOT_VARIABLE]) if ROOT_VARIABLE in os.environ else None
    if shadow:
        redirect.install(shadow)
    if scratch.TRIAL_VARIABLE in os.environ:
        _complete(shadow)
    for function in os.environ.get(AT_START_VARIABLE, "").split():
        with contextlib.suppress(BadSetting):  # this Python may be too old for it
            imports.load(function)()


def call_in_new_pythons(function: Callable[[], None]) -> None:
    """Have each Python process that the job starts, such as a spawned worker, call `function`.

    It is called at start-up, before any of the job's code.
    """
    names = os.environ.get(AT_START_VARIABLE, "").split()
    name = "{}:{}".format(function.__module__, function.__name__)
    os.environ[AT_START_VARIABLE] = " ".join(dict.fromkeys([*names, name]))


def _complete(files: Any) -> None:
    """Install the sandbox's hooks that must come last.

    They report new environment variables and subprocesses to the supervisor. If `files` is a
    `ShadowTree`, they also redirect Unix socket paths and record new shared memory.
    """
    client.keep_informed()
    if isinstance(files, ShadowTree):
        redirect.install_for_sockets(files)
        client.note_shared_memory()


def print_best_level() -> None:
    """Print the strongest sandbox level that this machine allows.

    The process is unusable afterwards, since it may have entered an overlay.
    """
    allowed = _allowed_levels()
    if COPY_ON_WRITE in allowed and Overlay.enter(_likely_places([])):
        print(COPY_ON_WRITE)
    else:
        print(LANDLOCK if LANDLOCK in allowed and landlock.is_available() else PYTHON)


def _allowed_levels() -> Any:
    """Return the sandbox levels that SLOWBOOK_GUARD and the Linux kernel allow, strongest first."""
    best = os.environ.get(VARIABLE) or COPY_ON_WRITE
    if best not in LEVELS:
        raise BadSetting("{} cannot be {!r}. Use {}.".format(VARIABLE, best, ", ".join(LEVELS)))
    return LEVELS[LEVELS.index(best if seccomp.is_available() else PYTHON) :]


def _likely_places(hints: List[str]) -> List[str]:
    """Return the paths where the job is likely to write."""
    paths = [".", os.path.expanduser("~"), tempfile.gettempdir(), "/var/tmp"]
    paths += [path for hint in hints for path in re.findall(r"[\w.~-]*/[^\s\"',:={}]+", hint)]
    paths += [hint for hint in hints if os.path.lexists(hint.replace("\0", ""))]
    if os.access(".", os.R_OK):
        paths += [entry.name for entry in os.scandir(".") if entry.is_symlink()]
    return sorted({os.path.realpath(os.path.expanduser(path.replace("\0", ""))) for path in paths})
