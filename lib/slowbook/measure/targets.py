"""Find the file, and the function or arguments, named by text such as `train.py:build`."""

import ast
import os
from contextlib import chdir
from pathlib import Path

from slowbook import addons
from slowbook.errors import BadInput, nearest
from slowbook.records.findings import Named
from slowbook.store import Run, project_folder
from slowbook.worker.process.job import Target

FORMS = (
    'A target is train.py:build, a notebook, or a command in quotes, such as "train.py --lr 1" '
    'or "python -m package.train".'
)
_IMPORTING_CALLS = ("import_module", "__import__")


def locate(text: str, run: Run | None = None) -> Target:
    """Resolve text such as `train.py:build` to the file, function and arguments to run.

    The current folder is searched first, and then the project's. With `run`, the text may also name
    a `%%workload` cell.
    """
    try:
        return _locate_here(text, run)
    except BadInput:
        with chdir(project_folder()):
            return _locate_here(text, run)


def locate_with_folder(text: str, run: Run, settings: Named) -> Target:
    """Resolve text such as `train.py:build` to the code to run, and choose its working folder.

    The working folder is either the project's folder or the current one.
    """
    located, here, project = locate(text, run), Path.cwd(), project_folder().resolve()
    if located.folder:
        return located
    path = Path(os.path.normpath(located.path or project))
    in_project = path.is_relative_to(project) and not path.is_relative_to(here)
    values = [*located.arguments, *map(str, settings.values())]
    written_for_here = path.is_relative_to(run.folder.resolve()) or any("../" in v for v in values)
    return located.replace(folder=str(project if in_project and not written_for_here else here))


def read_source(path: str) -> str:
    """Return a Python file's text, or raise BadInput if it cannot be decoded."""
    try:
        return Target(path).source()
    except (SyntaxError, UnicodeDecodeError) as error:
        raise BadInput(f"Python cannot read {path}: {error}. Save it as UTF-8.") from None


def imported_modules(source: str) -> set[str]:
    """Return the top-level modules that a source imports, by a statement or by a literal name."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # the trial says what is wrong
        return set()
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_IMPORTING_CALLS):
            names += [
                str(argument.value)
                for argument in node.args[:1]
                if isinstance(argument, ast.Constant)
            ]
    return {name.partition(".")[0] for name in names}


def _locate_here(text: str, run: Run | None) -> Target:
    """Resolve text such as `train.py:build` to the code to run, relative to the current folder."""
    name, colon, function = text.rpartition(":")
    if not (colon and function.isidentifier()):
        name, function = text, ""
    if run and name.isidentifier():
        return Target(str(cell_file(name, run)), function or "build")
    if function and name.endswith(".py") and (Path(name).is_file() or ".py" not in name[:-3]):
        return Target(existing_file(name), function)
    return addons.service("script", "Running a script")(text, run)


def existing_file(name: str) -> str:
    """Return a file's absolute path, or raise BadInput if it is missing."""
    if not Path(name).is_file():
        raise BadInput(f"There is no Python file {name}. {FORMS}")
    return str(Path(name).absolute())


def cell_file(name: str, run: Run) -> Path:
    """Return the file of a `%%workload` cell, or raise BadInput if the cell has not run."""
    if not run.workload_path(name).is_file():
        written = sorted(cell.stem for cell in run.workload_path("_").parent.glob("*.py"))
        raise BadInput(
            f"There is no workload {name}: run its %%workload cell first. {nearest(name, written)}"
        )
    return run.workload_path(name)
