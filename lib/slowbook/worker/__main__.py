"""The entry point of every measured process. It is started by its path, in any Python."""

import os
import sys
from typing import Any, Dict


def main() -> None:
    """Make slowbook importable, and call the "module:function" named first on the command line."""
    folder = os.path.dirname(os.path.abspath(__file__))
    # Remove this folder from sys.path, so that our modules cannot shadow the user's.
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(folder)]
    packages: Dict[str, Any] = {"__file__": os.path.join(folder, "packages.py")}
    with open(packages["__file__"], "rb") as file:
        exec(file.read(), packages)
    packages["make_importable"]()
    from slowbook.worker.process import imports

    imports.load(sys.argv[1])(*sys.argv[2:])


if __name__ == "__main__":
    main()
