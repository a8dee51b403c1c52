"""A rank is guarded by the process that started it, whose view or mirror all the ranks share."""

import contextlib
import os
import shutil
import sys
from typing import Any, List

from ...records.messages import Guarded
from .. import patching, stacks
from ..process import scratch
from . import COPY_ON_WRITE, caches, mirror, natives, smooth_over


class RankGuard:
    """The shared files cannot be renewed from here, so each rank removes those that it made."""

    def __init__(self, guarded: Guarded) -> None:
        self.level, self._guarded, self._start = guarded.level, guarded, os.getcwd()
        self._spared = [*guarded.changes, *caches.folders()]
        self._own = scratch.folder()
        self._made: List[str] = []
        smooth_over(guarded.began)
        sys.addaudithook(self._audit)
        for name in natives.SAVERS:
            patching.wrap(name, self._saving)

    def start_again(self) -> None:
        os.chdir(self._start)
        while self._made:
            path = self._made.pop()
            with contextlib.suppress(OSError):
                (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)

    def keep_caches(self) -> None:
        for folder, changes in self._guarded.changes.items():
            if self.level != COPY_ON_WRITE:
                changes = mirror.Mirror(os.environ[mirror.ROOT_VARIABLE]).changes_in(folder)
            caches.keep(folder, changes)

    def _audit(self, event: str, arguments: Any) -> None:
        if event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT):
            self._note(arguments[0])
        elif event == "os.rename":
            self._note(arguments[1])

    def _saving(self, save: Any, *arguments: Any, **options: Any) -> Any:
        for each in (*arguments[1:2], options.get("f"), options.get("filename")):
            self._note(each)
        return save(*arguments, **options)

    def _note(self, given: Any) -> None:
        if not isinstance(given, (str, os.PathLike)) or os.path.lexists(given):
            return
        path = os.path.abspath(given)
        is_spared = os.path.dirname(path) == self._own or any(f in path for f in self._spared)
        # A module is imported only once, and would miss what it made.
        lasting = (n == "tempfile" or n.endswith("importlib._bootstrap") for n in stacks.modules())
        if not (is_spared or path.startswith("/dev/") or any(lasting)):
            self._made.append(path)
