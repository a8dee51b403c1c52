"""Started by file path, so that an interpreter needs nothing installed to be an arm."""

import importlib
import os
import sys
import types


def main() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    # Under a private name, and off the path, our modules cannot shadow the user's.
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(folder)]
    package = types.ModuleType("_slowbook")
    package.__path__ = [os.path.dirname(folder)]
    sys.modules.setdefault(package.__name__, package)  # the guard may have loaded it in a rank
    if sys.argv[1] == "guard":  # say which level this machine allows
        print(importlib.import_module("_slowbook.worker.sandbox").best_level())
    elif sys.argv[1] == "rank":
        job = importlib.import_module("_slowbook.worker.process.job")
        job.serve_as_rank(int(sys.argv[2]), sys.argv[3:])
    else:
        importlib.import_module("_slowbook.worker.process.parent").serve(int(sys.argv[1]))


if __name__ == "__main__":
    main()
