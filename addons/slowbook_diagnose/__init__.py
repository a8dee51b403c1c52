"""Everything for a user's own job, one folder for each feature. docs/architecture.md has a map.

A feature's `EXTENSIONS` says how it extends the library. Its `inside/` runs in the measured
process, with Python 3.10 or later, the standard library and torch. This file loads on any Python.
"""

import importlib
import pkgutil
import sys
from typing import Dict, Iterator

if sys.version_info < (3, 10):
    from slowbook.worker.process.failures import BadSetting

    raise BadSetting(
        "The job uses Python {}, and slowbook needs Python 3.10 or later to measure it. Upgrade "
        "it, or name another environment with --python.".format(sys.version.split()[0])
    )


def extensions() -> Iterator[Dict[str, Dict[str, str]]]:
    """Yield each feature's extensions, with the full names of their modules."""
    for feature in pkgutil.iter_modules(__path__, __name__ + "."):
        listed = getattr(importlib.import_module(feature.name), "EXTENSIONS", {})
        for point, entries in listed.items():
            yield {point: {name: feature.name + "." + entries[name] for name in entries}}
