"""Have a job import its code from a commit's checkout, wherever Python would have found it."""

import importlib.machinery
import importlib.util
import os
import sys
from dataclasses import dataclass
from typing import Any

from slowbook.worker.process.job import Job, JobChange


@dataclass(frozen=True)
class Checkout(JobChange):
    needs_modules = True

    repository: str  # the user's working tree
    folder: str  # where the commit's files are, with links to the tree's untracked ones
    commit: str | None = None  # None for the working tree itself

    def counterpart(self, path: str) -> str:
        """Map a path in the working tree to the commit's checkout. Other paths are left alone."""
        real = os.path.realpath(path)
        if _holds(self.folder, real) or not _holds(self.repository, real):
            return path
        moved = self.folder + real[len(self.repository) :]
        return path if os.path.realpath(moved) == real else moved

    def before_start(self, job: Job) -> None:
        """Redirect `sys.path`, PYTHONPATH and imports to the checkout."""
        sys.path[:] = map(self.counterpart, sys.path)
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = [self.counterpart(path) for path in inherited]
        source = os.path.join(self.folder, "src")
        if os.path.isdir(source) and not os.path.exists(os.path.join(source, "__init__.py")):
            installed = (n for n, path in enumerate(sys.path) if path.endswith("-packages"))
            sys.path.insert(next(installed, len(sys.path)), source)
        if paths:
            os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        sys.meta_path.insert(0, _CheckoutFinder(self))


def _holds(folder: str, path: str) -> bool:
    """Say whether a path is in this folder."""
    return (path + os.sep).startswith(folder + os.sep)


class _CheckoutFinder:
    """An import finder that moves the working tree's modules to the checkout."""

    def __init__(self, checkout: Checkout) -> None:
        self._checkout, self._is_searching = checkout, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Find a module in the usual way, and return its counterpart in the checkout."""
        if self._is_searching:  # avoid recursion, as other finders may also search sys.meta_path
            return None
        self._is_searching = True
        try:
            others = (f for f in sys.meta_path if hasattr(f, "find_spec"))
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        finally:
            self._is_searching = False
        if not (spec and spec.has_location) or "-packages" + os.sep in spec.origin:
            return spec
        moved = self._checkout.counterpart(spec.origin)
        if moved == spec.origin:
            return spec
        home = os.path.dirname(os.path.dirname(moved) if spec.submodule_search_locations else moved)
        if path is None and home not in sys.path:
            sys.path.append(home)  # for a loader's spawned workers, which have no such finder
        if os.path.isfile(moved):
            return importlib.util.spec_from_file_location(name, moved)
        homes = [home, self._checkout.folder] if path is None else [home]
        spec = importlib.machinery.PathFinder.find_spec(name, homes)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)
        return spec
