"""Measure, explain and publish PyTorch slowdowns. docs/investigations.md describes these names.

Every measured process imports this file, so it keeps to Python 3.6 and imports names on first use.
"""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from slowbook.book.experiments import (
        compare,
        fit,
        profile,
        same_work,
        show,
        sweep,
        trace,
        try_step,
    )
    from slowbook.book.peeking import peek
    from slowbook.book.session import start
    from slowbook.errors import BadInput, SlowbookError, WorkloadError
    from slowbook.explain.runs import load_runs
    from slowbook.measure.arm import Arm

_MODULES = {
    "book.experiments": "compare fit profile same_work show sweep trace try_step",
    "book.peeking": "peek",
    "book.session": "start",
    "errors": "BadInput SlowbookError WorkloadError",
    "explain.runs": "load_runs",
    "measure.arm": "Arm",
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names.split()}
# These names measure nothing, so they work on any operating system.
_PORTABLE = ("BadInput", "SlowbookError", "WorkloadError", "load_runs")


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used."""
    if sys.version_info < (3, 11):  # pickle may search this module in a measured job's older Python
        raise AttributeError(f"slowbook.{name} needs Python 3.11 or later")
    if name == "__all__":
        return __dir__()
    # Python asks for a submodule here before it imports it, and tools ask for special names.
    is_internal = name.startswith("_") or importlib.util.find_spec(f"slowbook.{name}")
    if is_internal or name not in __dir__():
        raise AttributeError(f"module 'slowbook' has no attribute {name!r}")
    addons, errors = map(importlib.import_module, ("slowbook.addons", "slowbook.errors"))
    if name not in _PORTABLE and name not in addons.names("portable_names"):
        errors.require_linux(f"slowbook.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"slowbook.{_MODULE_OF[name]}"), name)
    return addons.get("names", name) or addons.get("portable_names", name)


def __dir__() -> List[str]:
    addons = importlib.import_module("slowbook.addons")
    return sorted([*_MODULE_OF, *addons.names("names"), *addons.names("portable_names")])


def load_ipython_extension(shell: Any) -> None:
    """Register `%%workload` and the add-ons' magics. `%load_ext slowbook` calls this."""
    importlib.import_module("slowbook.errors").require_linux("Measuring a cell")
    importlib.import_module("slowbook.book.session").load_extension(shell)
