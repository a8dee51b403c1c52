"""The points at which the add-ons extend the library. The library never names their modules.

An add-on's `extensions()` gives entries for these points. An entry is a name and a "module:object",
which is imported only when it is needed. docs/architecture.md lists what each point expects.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any, Literal, get_args

from slowbook.errors import BadInput
from slowbook.worker import packages

Point = Literal[
    "names",  # public names that are added to the `slowbook` package
    "portable_names",  # public names that also work on systems other than Linux
    "run",  # methods and properties of what `start` returns
    "magics",
    "commands",
    "rules",
    "checks",  # checks on combinations of a notebook's parameters, by the notebook's name
    "services",  # single functions and classes, which the library asks for by name
    "observers",
    "before_runs",
    "run_opened",
    "caveats",
    "before_passing",
    "findings",
    "pages",
]
Extensions = dict[Point, dict[str, str]]


@cache
def _entries() -> Extensions:
    """Collect the entries of all installed add-ons, by extension point."""
    packages.make_importable()
    entries: Extensions = {point: {} for point in get_args(Point)}
    for name in filter(packages.FOLDERS.__contains__, packages.ADDONS):
        for extensions in importlib.import_module(name).extensions():
            for point, added in extensions.items():
                entries[point] |= added
    return entries


def names(point: Point) -> list[str]:
    """Return the names that add-ons have registered at an extension point."""
    return list(_entries()[point])


def get(point: Point, name: str) -> Any:
    """Return what an add-on registered under this name at an extension point, or None."""
    entry = _entries()[point].get(name)
    return entry and pkgutil.resolve_name(entry)


def every(point: Point) -> list[Any]:
    """Import and return every object that add-ons have registered at an extension point."""
    return [get(point, name) for name in names(point)]


def service(name: str, needed_for: str) -> Any:
    """Return the function or class that an add-on registered as the service `name`.

    If it is missing, raise BadInput with a message that names the feature, `needed_for`.
    """
    if entry := get("services", name):
        return entry
    raise BadInput(
        f"{needed_for} needs one of slowbook's add-ons, which is missing from this copy. "
        "Install slowbook again."
    )
