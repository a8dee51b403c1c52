"""Keep a script from changing any file, while it believes that it does. See docs/safety.md."""

import functools
import os
import re
import tempfile
import time
from typing import Any, List

from ...records.messages import Guarded
from .. import patching
from ..process import scratch
from ..process.failures import BadSetting
from . import caches, landlock, moves, redirect
from .mirror import Mirror
from .view import View

LEVELS = COPY_ON_WRITE, LANDLOCK, PYTHON = "copy-on-write", "landlock", "python"
VARIABLE = "SLOWBOOK_GUARD"
LARGEST_MAPPED_COPY_BYTES = 16 << 20


class Guard:
    """Protects for the rest of this process, which must have one thread so far.

    `hints` are texts, such as its arguments, that may name places where the script will write.
    """

    def __init__(self, hints: List[str]) -> None:
        self._start, self._began = os.getcwd(), time.time()
        self._caches, self._temporary = caches.folders(), tempfile.gettempdir()
        self._files: Any = None
        allowed = _allowed_levels()
        if COPY_ON_WRITE in allowed:
            self._files = View.enter(_likely_places(hints) + self._caches)
            self.level = COPY_ON_WRITE
        if not self._files:
            caches.relocate()
            self._files = Mirror.create(scratch.folder())
            held = LANDLOCK in allowed and landlock.forbid_writing(but=scratch.command_folder())
            self.level = LANDLOCK if held else PYTHON
            redirect.install_for_all_pythons(self._files, by_python_alone=not held)
        smooth_over(self._began)
        self._prepare()

    def for_ranks(self) -> Guarded:
        changes = {folder: self._files.changes_in(folder) for folder in self._caches}
        return Guarded(self.level, self._began, changes)

    def start_again(self) -> None:
        """Forget what the script has changed, apart from its caches."""
        self.keep_caches()
        self._files.renew()
        self._prepare()

    def keep_caches(self) -> None:
        for folder in self._caches:
            caches.keep(folder, self._files.changes_in(folder))

    def _prepare(self) -> None:
        os.chdir(self._start)
        if self.level != COPY_ON_WRITE:  # where native code, such as a compiler, may write too
            temporary = self._files.own_folder(self._temporary)
            os.environ["TMPDIR"] = tempfile.tempdir = temporary
        caches.restore()


def smooth_over(began: float) -> None:
    """Keep working what a view or a mirror would otherwise break, in this process."""
    moves.allow_across_devices()
    patching.wrap("numpy:memmap.__new__", functools.partial(_mapping, began))


def _mapping(
    began: float, original: Any, kind: Any, filename: Any, *rest: Any, **options: Any
) -> Any:
    """NumPy maps for writing by default, which would have a whole dataset copied."""
    given = dict(zip(("dtype", "mode", "offset", "shape", "order"), rest), **options)
    named = isinstance(filename, (str, os.PathLike))
    if named and given.get("mode", "r+") in ("r+", "readwrite"):
        status = os.stat(filename)
        if status.st_size > LARGEST_MAPPED_COPY_BYTES and status.st_ctime < began:
            given["mode"] = "c"
    return original(kind, filename, **given)


def best_level() -> str:
    """Try it out. The process is of no use afterwards."""
    allowed = _allowed_levels()
    if COPY_ON_WRITE in allowed and View.enter(_likely_places([])):
        return COPY_ON_WRITE
    return LANDLOCK if LANDLOCK in allowed and landlock.is_available() else PYTHON


def _allowed_levels() -> Any:
    best = os.environ.get(VARIABLE) or COPY_ON_WRITE
    if best not in LEVELS:
        raise BadSetting("{} cannot be {!r}. Use {}.".format(VARIABLE, best, ", ".join(LEVELS)))
    return LEVELS[LEVELS.index(best) :]


def _likely_places(hints: List[str]) -> List[str]:
    paths = [".", os.path.expanduser("~"), tempfile.gettempdir(), "/var/tmp"]
    paths += [path for hint in hints for path in re.findall(r"[\w.~-]*/[^\s\"',:={}]+", hint)]
    paths += [hint for hint in hints if os.path.lexists(hint.replace("\0", ""))]
    if os.access(".", os.R_OK):
        paths += [entry.name for entry in os.scandir(".") if entry.is_symlink()]
    return sorted({os.path.realpath(os.path.expanduser(path.replace("\0", ""))) for path in paths})
