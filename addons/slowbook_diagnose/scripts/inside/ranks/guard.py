"""A rank is guarded by the process that started it, whose view or mirror all the ranks share."""

import os

from slowbook.worker.process.job import Guard
from slowbook_sandbox.inside import COPY_ON_WRITE, caches, compat, mirror
from slowbook_sandbox.inside.messages import Guarded


class RankGuard(Guard):
    def __init__(self, guarded: Guarded) -> None:
        self.level, self._guarded = guarded.level, guarded
        compat.install(guarded.began)

    def keep_caches(self) -> None:
        for folder, changes in self._guarded.changes.items():
            if self.level != COPY_ON_WRITE:
                changes = mirror.Mirror(os.environ[mirror.ROOT_VARIABLE]).changes_in(folder)
            caches.keep(folder, changes)
