"""Renaming, where the guard has put a boundary that the real file system lacks.

A user's overlays cannot rename a folder, or move a file from one to another. Nor can the first
version of Landlock move anything between folders.
"""

import errno
import os
import shutil
from typing import Any

from slowbook.worker import patching


def allow_across_devices() -> None:
    for name in ("os:rename", "os:replace"):
        patching.wrap(name, _renaming)


def _renaming(original: Any, src: Any, dst: Any, **options: Any) -> None:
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
