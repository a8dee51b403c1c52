"""Keep renames and NumPy's memory maps working inside the sandbox.

An unprivileged user's overlays cannot rename a folder, or move a file from one overlay to another.
Nor can the first version of Landlock move anything between folders.
"""

import errno
import functools
import os
import shutil
from typing import Any

from slowbook.worker import patching

LARGEST_MAPPED_COPY_BYTES = 16 << 20


def install(began: float) -> None:
    """Wrap renames and NumPy's memory maps, which the sandbox would otherwise break."""
    patching.wrap(["os:rename", "os:replace"], _renaming)
    patching.wrap("numpy:memmap.__new__", functools.partial(_mapping, began))


def _mapping(
    began: float, original: Any, kind: Any, filename: Any, *rest: Any, **options: Any
) -> Any:
    """Create a `numpy.memmap`, in copy-on-write mode if it would update a large existing file.

    The sandbox would otherwise copy the whole file. `began` is the time when the sandbox started.
    """
    given = dict(zip(("dtype", "mode", "offset", "shape", "order"), rest), **options)
    named = isinstance(filename, (str, os.PathLike))
    if named and given.get("mode", "r+") in ("r+", "readwrite"):
        status = os.stat(filename)
        if status.st_size > LARGEST_MAPPED_COPY_BYTES and status.st_ctime < began:
            given["mode"] = "c"
    return original(kind, filename, **given)


def _renaming(original: Any, src: Any, dst: Any, **options: Any) -> None:
    """Rename a file or folder, or copy and delete it if the sandbox causes a cross-device error."""
    try:
        return original(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or options:
            raise
    aside = os.path.join(os.path.dirname(os.path.abspath(dst)), ".slowbook-" + os.urandom(6).hex())
    is_folder = os.path.isdir(src) and not os.path.islink(src)
    remove: Any = shutil.rmtree if is_folder else os.remove
    if is_folder:
        shutil.copytree(src, aside, symlinks=True)
    else:
        shutil.copy2(src, aside, follow_symlinks=False)
    try:
        original(aside, dst)
    except OSError:
        remove(aside)
        raise
    remove(src)
