"""List what the job has imported, and keep our own imports apart from it."""

import contextlib
import hashlib
import importlib
import importlib.machinery
import os
import sys
from typing import Any, Dict, Iterator, List

from slowbook.worker import packages, stacks

_AT_START = frozenset(sys.modules)
_STANDARD = os.path.dirname(os.path.abspath(os.__file__))
# We import these and torch does not. So a job may have its own, in a folder that it adds later.
_ONLY_OURS = ("fractions", "getpass", "resource", "statistics")


def load(name: str) -> Any:
    """Import one of slowbook's modules, and return the attribute named by "module:attribute".

    The job's folders are off `sys.path` meanwhile, so its files cannot shadow our imports.
    """
    module, _, attribute = name.partition(":")
    with standard_only():
        return getattr(importlib.import_module(module), attribute)


@contextlib.contextmanager
def standard_only() -> Iterator[None]:
    """Take the job's folders off `sys.path` for the length of the block."""
    whole = sys.path[:]
    del sys.path[: len(_ahead_of_the_standard())]
    try:
        yield
    finally:
        sys.path[:] = whole


def unload_shadowing_modules() -> None:
    """Remove modules that slowbook imported from `sys.modules`, if the job may have its own.

    They would shadow the job's modules of the same name. Our code keeps its references to them.
    """
    ahead = _ahead_of_the_standard()
    loaded = {name.partition(".")[0] for name in sys.modules} - _AT_START
    loaded -= {*packages.FOLDERS, "sitecustomize", *sys.builtin_module_names}
    hiding = {name for name in loaded if _is_elsewhere(name, ahead)}.union(_ONLY_OURS)
    for name in [name for name in sys.modules if name.partition(".")[0] in hiding]:
        del sys.modules[name]


def _is_elsewhere(name: str, folders: List[str]) -> bool:
    """Say whether `folders` hold a module called `name` that is not the one already imported."""
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    origin = spec.origin if spec and spec.has_location else None
    return origin not in (None, getattr(sys.modules.get(name), "__file__", None))


def _ahead_of_the_standard() -> List[str]:
    """Return the folders that come before the standard library on `sys.path`."""
    places = [os.path.abspath(path) for path in sys.path]
    return sys.path[: places.index(_STANDARD)] if _STANDARD in places else []


def code_in_use(script: str) -> Dict[str, str]:
    """Return a digest of the script, and of each module of the user's that has been imported."""
    files = modules_in_use().values()
    digests = {}
    for path in [script, *filter(stacks.is_users_file, files)]:
        if os.path.isabs(path) and os.path.isfile(path):
            with open(path, "rb") as file:
                digests[os.path.normpath(path)] = hashlib.sha256(file.read()).hexdigest()[:12]
    return digests


def modules_in_use() -> Dict[str, str]:
    """Return the file of each module that has been imported, by its name."""
    modules = [
        (n, module) for n, module in list(sys.modules.items()) if isinstance(module, type(os))
    ]
    files = {
        n: object.__getattribute__(module, "__dict__").get("__file__") for n, module in modules
    }
    return {name: file for name, file in files.items() if isinstance(file, str)}
