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
    load = importlib.import_module("_slowbook.worker.process.imports").load
    role, *arguments = sys.argv[1:]
    if role == "guard":  # say which level this machine allows
        print(load("guard.inside").best_level())
    elif role == "rank":
        load("worker.process.serving").serve_as_rank(int(arguments[0]), arguments[1:])
    elif role == "trial":
        load("worker.process.serving").serve(int(arguments[0]))
    else:
        load("worker.process.parent").serve(*map(int, arguments), is_warm=role == "warm")


if __name__ == "__main__":
    main()
