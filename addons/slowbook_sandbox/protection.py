"""How well this machine can guard the user's files from their job, in words."""

import os
import subprocess
import sys
import tempfile
from functools import cache

from slowbook import temporary
from slowbook.errors import BadInput, nearest
from slowbook.measure.parents import WORKER
from slowbook.records.findings import Caveat
from slowbook.worker.process import scratch
from slowbook_sandbox import inside as guard

_PRINT_LEVEL = "slowbook_sandbox.inside:print_best_level"
PROMISES = {
    guard.COPY_ON_WRITE: "Your job and all that it starts work on a copy-on-write view, so no "
    "file of yours is changed.",
    guard.LANDLOCK: "What your job writes through Python goes to a temporary folder, and the "
    "kernel refuses any other write.",
    guard.PYTHON: "Only Python guards your files. What your job writes through Python goes to a "
    "temporary folder, but NOT guarded is whatever another program or a native library writes, "
    "deletes or sends. Back up your checkpoints first.",
}


def level() -> str:
    """Return the level that a job would get here."""
    asked = os.environ.get(guard.VARIABLE)
    if asked and asked not in guard.LEVELS:
        raise BadInput(f"{guard.VARIABLE} cannot be {asked!r}. {nearest(asked, guard.LEVELS)}")
    return _tried(asked, os.getcwd(), tempfile.gettempdir())


def require_a_guard() -> None:
    if level() == guard.PYTHON and os.environ.get(guard.VARIABLE) != guard.PYTHON:
        raise BadInput(guard.NOT_CHOSEN)


def notice(allow_network: bool) -> str:
    network = "Its GET and HEAD requests go out, and all other sending is stopped."
    if allow_network:
        network = "With --allow-network, every start sends whatever your job sends."
    return f"Your job is run many times and stopped early. {PROMISES[level()]} {network}"


def caveats(level: str | None) -> list[Caveat]:
    return [{"code": "unprotected", "text": PROMISES[level]}] if level == guard.PYTHON else []


@cache
def _tried(*circumstances: str | None) -> str:
    folder = tempfile.mkdtemp(dir=temporary.folder().path)
    try:
        command = [sys.executable, "-I", "-S", "-B", str(WORKER), _PRINT_LEVEL]
        env = os.environ | {scratch.VARIABLE: folder}
        said = subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()
    finally:
        scratch.remove(folder)
    return said or guard.PYTHON
