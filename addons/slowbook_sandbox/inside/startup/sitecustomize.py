"""Runs in each Python that a sandboxed job starts, such as a spawned worker, to sandbox it too."""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any, Dict

_LIBRARY_PLACES = ("../../..", "../../../../lib")


def _start() -> None:
    """Apply the job's sandbox to this Python process, and run any other `sitecustomize` module."""
    here = os.path.dirname(os.path.abspath(__file__))
    # The library lies beside this package in a wheel, and in lib/ in a checkout.
    paths = (os.path.join(here, up, "slowbook/worker/packages.py") for up in _LIBRARY_PLACES)
    packages: Dict[str, Any] = {"__file__": next(filter(os.path.isfile, paths))}
    with open(packages["__file__"], "rb") as file:
        exec(file.read(), packages)
    packages["make_importable"]()
    from slowbook.worker.process import imports

    imports.load("slowbook_sandbox.inside:join")()
    # Python has yet to add the script's folder.
    sys.path.insert(0, os.path.dirname(os.path.realpath(getattr(sys, "argv", [""])[0] or "-")))
    imports.unload_shadowing_modules()
    del sys.path[0]

    # This file hides the installation's own, if there is one.
    others = [path for path in sys.path if os.path.abspath(path) != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


_start()
