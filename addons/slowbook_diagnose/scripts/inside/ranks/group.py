"""The job's process group, on a port of its own."""

import os
from collections.abc import Callable
from typing import Any

from slowbook.worker import patching
from slowbook_diagnose.scripts.inside import hooks
from slowbook_diagnose.scripts.inside.ranks.messages import RankLaunch

_ARGUMENTS = ("backend", "init_method", "timeout", "world_size", "rank", "store", "group_name")


class Group:
    """Moves the job's process group to a free port. `joining` returns the launch for a rank."""

    def __init__(self, joining: Callable[[int], RankLaunch | None]) -> None:
        self._joining = joining
        # Noted now, since many a script sets these whatever its launcher chose.
        has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._agents_port = os.environ.get("MASTER_PORT") if has_agent else None
        patching.wrap(hooks.GROUP_JOINED, self._initializing)

    def _initializing(self, initialize: Any, *arguments: Any, **options: Any) -> None:
        """Call `init_process_group` with the trial's own address and port."""
        options.update(zip(_ARGUMENTS, arguments))
        launch = self._joining(max(options.get("world_size") or 1, _world_in_environment()))
        if launch:
            # The port that it names may be another arm's, or that of a job that is running.
            port = self._agents_port or str(launch.port)
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            method, mark, query = (options.get("init_method") or "").partition("?")
            if method.startswith(("tcp:", "file:")):
                options["init_method"] = "tcp://127.0.0.1:" + port + mark + query
        initialize(**options)


def _world_in_environment() -> int:
    """Return WORLD_SIZE, or 1."""
    return int(os.environ.get("WORLD_SIZE") or 1)
