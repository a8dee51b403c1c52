"""A rank's part of the sandbox, which it inherits from the process that started it."""

import os

from slowbook.worker.process.job import Guard
from slowbook_sandbox.inside import COPY_ON_WRITE, caches, compat, mirror
from slowbook_sandbox.inside.messages import Guarded


class RankGuard(Guard):
    def __init__(self, guarded: Guarded) -> None:
        self.level, self._guarded = guarded.level, guarded
        compat.install(guarded.began)

    def keep_caches(self) -> None:
        """Keep what this rank has downloaded or compiled, for later trials."""
        for folder, changes in self._guarded.changes.items():
            if self.level != COPY_ON_WRITE:
                changes = mirror.Mirror(os.environ[mirror.ROOT_VARIABLE]).changes_in(folder)
            caches.keep(folder, changes)
