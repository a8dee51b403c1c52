"""The names and paths that a run lists, so that its report can leave them out."""

import getpass
import socket
import sys
from contextlib import suppress
from pathlib import Path

from slowbook.worker import packages


def words(run_folder: Path) -> dict[str, str]:
    """Return a placeholder for each private name and path of this machine.

    They are stored with a run, since another machine may publish it.
    """
    replacements = {
        str(Path.cwd()): ".",
        str(Path.home()): "~",
        **{folder: f"<{name}>" for name, folder in packages.FOLDERS.items()},
        sys.prefix: "<python>",
        str(run_folder): "<run>",
        socket.gethostname(): "<host>",
        socket.gethostname().partition(".")[0]: "<host>",
    }
    with suppress(KeyError, OSError):  # a container's user may have no name
        replacements[getpass.getuser()] = "<user>"
    return {word: stand_in for word, stand_in in replacements.items() if len(word) > 1}
