"""Find slowbook's three packages, and import them directly from their folders.

A measured process may run in any Python, which need not have slowbook installed. So the packages
are never looked for on `sys.path`. This file imports nothing of ours, so it can be run first.
"""

import importlib.util
import os
import sys
from typing import Any, Dict

LIBRARY, ADDONS = "slowbook", ("slowbook_sandbox", "slowbook_diagnose")


def _find_folders() -> Dict[str, str]:
    """Return the folder of each installed slowbook package, by name."""
    library = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # The add-ons lie beside the library in a wheel, and in addons/ in a checkout.
    in_wheel = os.path.dirname(library)
    in_checkout = os.path.join(os.path.dirname(in_wheel), "addons")
    folders = {LIBRARY: library}
    for name in ADDONS:
        for place in (in_checkout, in_wheel):
            if os.path.isfile(os.path.join(place, name, "__init__.py")):
                folders[name] = os.path.join(place, name)
    return folders


FOLDERS = _find_folders()  # by the package's name, for those that are there


class _PackageFinder:
    """An import finder for slowbook's packages."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        """Return the import spec for one of slowbook's packages."""
        if name not in FOLDERS:
            return None
        opening = os.path.join(FOLDERS[name], "__init__.py")
        return importlib.util.spec_from_file_location(name, opening)


def make_importable() -> None:
    """Let this Python import slowbook's packages, even if they are not installed in it."""
    sys.meta_path.insert(0, _PackageFinder)
