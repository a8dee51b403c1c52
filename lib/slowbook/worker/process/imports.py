"""Keep our imports and the job's apart, where it has a module named like a standard one."""

import contextlib
import importlib
import importlib.machinery
import os
import sys
from typing import Any, Iterator, List

from slowbook.worker import packages

_AT_START = frozenset(sys.modules)
_STANDARD = os.path.dirname(os.path.abspath(os.__file__))
# We import these and torch does not. So a job may have its own, in a folder that it adds later.
_ONLY_OURS = ("fractions", "getpass", "resource", "statistics")


def load(name: str) -> Any:
    """Import one of our modules. The standard modules that it imports cannot be hidden."""
    with standard_only():
        return importlib.import_module(name)


@contextlib.contextmanager
def standard_only() -> Iterator[None]:
    whole = sys.path[:]
    del sys.path[: len(_ahead_of_the_standard())]
    try:
        yield
    finally:
        sys.path[:] = whole


def make_way() -> None:
    """Forget the modules that would hide the job's. Our own code keeps its references to them."""
    ahead = _ahead_of_the_standard()
    loaded = {name.partition(".")[0] for name in sys.modules} - _AT_START
    loaded -= {*packages.FOLDERS, "sitecustomize", *sys.builtin_module_names}
    hiding = {name for name in loaded if _is_elsewhere(name, ahead)}.union(_ONLY_OURS)
    for name in [name for name in sys.modules if name.partition(".")[0] in hiding]:
        del sys.modules[name]


def _is_elsewhere(name: str, folders: List[str]) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    origin = spec.origin if spec and spec.has_location else None
    return origin not in (None, getattr(sys.modules.get(name), "__file__", None))


def _ahead_of_the_standard() -> List[str]:
    """Return the script's folder and those of PYTHONPATH."""
    places = [os.path.abspath(path) for path in sys.path]
    return sys.path[: places.index(_STANDARD)] if _STANDARD in places else []
