"""Give the job's process group a free port, so that it cannot collide with another job's."""

import os
from collections.abc import Callable
from typing import Any

from slowbook.worker import patching
from slowbook_diagnose.scripts.inside import hooks
from slowbook_diagnose.scripts.inside.ranks.messages import RankLaunch

_ARGUMENTS = ("backend", "init_method", "timeout", "world_size", "rank", "store", "group_name")


class Group:
    """Moves the job's `torch.distributed` process group to a free port.

    `joining` is given the world size, and returns the `RankLaunch` if this process is a rank.
    """

    def __init__(self, joining: Callable[[int], RankLaunch | None]) -> None:
        self._joining = joining
        # Read now, since many scripts overwrite the variables that their launcher set.
        has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._agents_port = os.environ.get("MASTER_PORT") if has_agent else None
        patching.wrap(hooks.GROUP_JOINED, self._initializing)

    def _initializing(self, initialize: Any, *arguments: Any, **options: Any) -> None:
        """Call `init_process_group`, on localhost and this launch's own port if this is a rank."""
        options.update(zip(_ARGUMENTS, arguments))
        launch = self._joining(max(options.get("world_size") or 1, _world_in_environment()))
        if launch:
            # The script's own port may be in use by another variant, or by a running job.
            port = self._agents_port or str(launch.port)
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            method, mark, query = (options.get("init_method") or "").partition("?")
            if method.startswith(("tcp:", "file:")):
                options["init_method"] = "tcp://127.0.0.1:" + port + mark + query
        initialize(**options)


def _world_in_environment() -> int:
    """Return the number of ranks from the environment variable WORLD_SIZE, or 1 if it is unset."""
    return int(os.environ.get("WORLD_SIZE") or 1)
