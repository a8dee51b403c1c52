"""How well this machine can guard the user's files from a script, in words."""

import os
import subprocess
import sys
import tempfile
from functools import cache

from slowbook.errors import BadInput, nearest
from slowbook.measure.parents import WORKER
from slowbook.records.findings import Caveat
from slowbook.worker import sandbox
from slowbook.worker.process import scratch

PROMISES = {
    sandbox.COPY_ON_WRITE: "A script and all that it starts work on a copy-on-write view, so no "
    "file of yours is changed.",
    sandbox.LANDLOCK: "What a script writes through Python goes to a temporary folder, and the "
    "kernel refuses any other write. Another program can still change a file's permissions or "
    "times, or a file in /dev/shm.",
    sandbox.PYTHON: "This kernel offers neither mounts nor Landlock. What a script writes through "
    "Python goes to a temporary folder, but NOT guarded is whatever another program or a native "
    "library writes or deletes. Back up your checkpoints first.",
}


def level() -> str:
    """Return the level that a script would get here."""
    asked = os.environ.get(sandbox.VARIABLE)
    if asked and asked not in sandbox.LEVELS:
        raise BadInput(f"{sandbox.VARIABLE} cannot be {asked!r}. {nearest(asked, sandbox.LEVELS)}")
    return _tried(asked, os.getcwd(), tempfile.gettempdir())


def notice() -> str:
    return (
        f"The script is run many times and stopped early. {PROMISES[level()]} The common trackers "
        "are off, but databases, uploads and other services are not guarded."
    )


def caveats(level: str | None) -> list[Caveat]:
    return [{"code": "unprotected", "text": PROMISES[level]}] if level == sandbox.PYTHON else []


@cache
def _tried(*circumstances: str | None) -> str:
    folder = os.path.realpath(tempfile.mkdtemp(prefix="slowbook-"))
    try:
        command = [sys.executable, "-I", "-S", "-B", str(WORKER), "guard"]
        env = os.environ | {scratch.VARIABLE: folder}
        said = subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()
    finally:
        scratch.remove(folder)
    return said or sandbox.PYTHON
