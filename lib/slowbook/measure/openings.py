"""Decide whether a workload can run in a fork of a process that has imported torch.

It can if, before it imports torch, its file only imports the standard library and NumPy.
"""

import ast
import importlib.machinery
import sys
from pathlib import Path

from slowbook.worker.process.job import Target

_WITH_TORCH = {*sys.stdlib_module_names, "numpy"}


def can_be_forked(target: Target) -> bool:
    """Say whether a workload can run in a fork of a process that has already imported torch.

    The workload must be a `build` function whose file begins by importing torch.
    """
    path = Path(target.path)
    return bool(target.function) and not _hides_a_module(path.parent) and _reaches_torch(path, [])


def _hides_a_module(folder: Path) -> bool:
    """Say whether a folder has a file that would shadow torch, NumPy or a standard module."""
    names = {entry.name.partition(".")[0] for entry in folder.iterdir()} & {*_WITH_TORCH, "torch"}
    specs = (importlib.machinery.PathFinder.find_spec(name, [str(folder)]) for name in names)
    return any(spec and spec.has_location for spec in specs)


def _reaches_torch(path: Path, importers: list[Path]) -> bool:
    """Say whether a file imports torch before it does anything else."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # the trial says what is wrong
        return False
    for statement in statements:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            names = [statement.module or ""]
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue  # a docstring
        else:
            return False
        for name in (name.partition(".")[0] for name in names):
            if name == "torch":
                return True
            if name not in _WITH_TORCH:
                neighbour = path.with_name(f"{name}.py")
                return path not in importers and _reaches_torch(neighbour, [*importers, path])
    return False
