"""List the user's private names and paths, so that a run's report can leave them out."""

import getpass
import socket
import sys
from contextlib import suppress
from pathlib import Path

from slowbook.worker import packages


def words(run_folder: Path) -> dict[str, str]:
    """Map the user's name, the host's name and local paths to placeholders, such as "<user>".

    The mapping is stored with a run, since another machine may publish the run's report.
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
