"""A rank's part of the sandbox, which it inherits from the process that started it."""

import os

from slowbook.worker.process.job import NoSandbox
from slowbook_sandbox.inside import COPY_ON_WRITE, caches, compat, shadow_tree
from slowbook_sandbox.inside.messages import SharedSandbox


class RankSandbox(NoSandbox):
    def __init__(self, shared: SharedSandbox) -> None:
        self.level, self._shared = shared.level, shared
        compat.install(shared.began)

    def keep_caches(self) -> None:
        """Keep what this rank has downloaded or compiled, for later trials."""
        for folder, changes in self._shared.changes.items():
            if self.level != COPY_ON_WRITE:
                changes = shadow_tree.ShadowTree(os.environ[shadow_tree.ROOT_VARIABLE]).changes_in(
                    folder
                )
            caches.keep(folder, changes)
