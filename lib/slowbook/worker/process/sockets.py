"""Unix sockets in a trial's folder, which only its user can enter."""

import contextlib
import os
import socket
from typing import Iterator

TO_SLOWBOOK, TO_RANK_0 = "slowbook.socket", "rank-0.socket"


def listen(folder: str, name: str) -> socket.socket:
    """Return a Unix socket that listens under this name in the folder."""
    listener = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, name))
    with short_path(folder, name) as path:
        listener.bind(path)
    listener.listen(128)
    return listener


def connect(folder: str, name: str) -> socket.socket:
    """Connect to the Unix socket with this name in the folder."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with short_path(folder, name) as path:
            connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def short_path(folder: str, name: str) -> Iterator[str]:
    """Yield a short path to a file, since a socket's path may have only about 100 characters."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield "/proc/self/fd/{}/{}".format(descriptor, name)
    finally:
        os.close(descriptor)
