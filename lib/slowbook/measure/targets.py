"""From the text that names a workload to its file, with its function or its arguments."""

import ast
import os
import re
import shlex
import shutil
import sys
from contextlib import chdir
from itertools import dropwhile, takewhile
from pathlib import Path

from slowbook.errors import BadInput, nearest
from slowbook.records.findings import Named
from slowbook.records.location import KERNEL
from slowbook.records.messages import Copy, Target
from slowbook.store import Run, project_folder
from slowbook_diagnose.git.inside.checkout import Checkout
from slowbook_diagnose.scripts import cells
from slowbook_diagnose.scripts.inside.ranks.starting import OTHER_LAUNCHER, SEVERAL_NODES

FORMS = (
    'A target is train.py:build, a notebook, or a command in quotes, such as "train.py --lr 1" '
    'or "python -m package.train".'
)
_TORCHRUN, _ACCELERATE = "torch.distributed.run", "accelerate.commands.launch"
_LAUNCHERS: dict[tuple[str, ...], str] = {
    ("torchrun",): _TORCHRUN,
    ("accelerate", "launch"): _ACCELERATE,
    ("accelerate-launch",): _ACCELERATE,
    **{("-m", name): name for name in (_TORCHRUN, "torch.distributed.launch", _ACCELERATE)},
}
_OTHER_LAUNCHERS = r"deepspeed|mpirun|mpiexec|srun|horovodrun"
_IMPORTING_CALLS = ("import_module", "__import__")
_PYTHON = r"python[\d.]*"


def locate(text: str, run: Run | None = None) -> Target:
    """Return the file, with its function or a script's arguments. A run adds its own cells."""
    try:
        return _locate_here(text, run)
    except BadInput:
        with chdir(project_folder()):
            return _locate_here(text, run)


def locate_with_folder(text: str, run: Run, settings: Named) -> Target:
    """Add the `folder` to run it in: the project's, unless it was written for this one."""
    found, here, project = locate(text, run), Path.cwd(), project_folder().resolve()
    path = Path(os.path.normpath(found.path or project))
    if path.is_relative_to(run.folder.resolve()) and not (found.function or found.launcher):
        return found._replace(folder=str(path.parent))  # a cell that is run as a script
    in_project = not found.copy and path.is_relative_to(project) and not path.is_relative_to(here)
    values = [*(found.arguments or ()), *map(str, settings.values())]
    written_for_here = path.is_relative_to(run.folder.resolve()) or any("../" in v for v in values)
    return found._replace(folder=str(project if in_project and not written_for_here else here))


def in_checkout(target: Target, checkout: Checkout) -> Target:
    def moved(word: str) -> str:
        """An argument may be a path, or NAME=PATH. The path may hold an equals sign too."""
        found = re.fullmatch(r"(?s)(|.*?=)(/.*)", word)
        return found[1] + checkout.counterpart(found[2]) if found else word

    path = target.path and checkout.counterpart(target.path)
    folder = checkout.counterpart(target.folder)
    if not (os.path.isdir(folder) and (target.module or os.path.isfile(path))):
        name = os.path.relpath(target.path or target.folder, checkout.repository)
        raise BadInput(f"The commit {checkout.commit:.7} has no {name}. Choose one that has it.")
    return target._replace(
        path=path if os.path.isfile(path) else "",
        folder=folder,
        arguments=target.arguments and list(map(moved, target.arguments)),
        cells=target.cells and cells.to_run(cells.read(path)),
    )


def read_source(path: str) -> str:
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
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_IMPORTING_CALLS):
            names += [str(each.value) for each in node.args[:1] if isinstance(each, ast.Constant)]
    return {name.partition(".")[0] for name in names}


def _locate_here(text: str, run: Run | None) -> Target:
    name, colon, function = text.rpartition(":")
    if not (colon and function.isidentifier()):
        name, function = text, ""
    if run and name.isidentifier():
        return Target(str(_cell(name, run)), function or "build")
    if function and name.endswith(".py") and (Path(name).is_file() or ".py" not in name[:-3]):
        return Target(_file(name), function)
    try:
        words = [text] if not _is_no_file(text) and Path(text).is_file() else shlex.split(text)
    except ValueError as error:
        raise BadInput(f"Cannot read the target: {error}. {FORMS}") from None
    for program in (Path(word).name for word in takewhile(_is_no_file, words[:3])):
        if re.fullmatch(_OTHER_LAUNCHERS, program):
            raise BadInput(OTHER_LAUNCHER.format(program))
    if words and re.fullmatch(_PYTHON, Path(words[0]).name):
        if "/" in words[0] and shutil.which(words[0]) != sys.executable:
            raise BadInput(f"Give that Python as --python {words[0]}, and start with `python`.")
        words = list(dropwhile(lambda word: word in ("-u", "-B"), words[1:]))
    for opening, launcher in _LAUNCHERS.items():
        if words and (Path(words[0]).name, *words[1 : len(opening)]) == opening:
            return _launched(launcher, words[0], words[len(opening) :], run)
    if words[:1] == ["-m"] and words[1:]:
        return Target(_module_file(words[1]), arguments=words[2:], module=words[1])
    if not words or _is_no_file(words[0]):
        raise BadInput(f"It does not start with a Python file, a notebook or -m. {FORMS}")
    if words[0].endswith(".ipynb"):
        return _notebook(_file(words[0]), words[1:])
    if run and (cell := run.workload_path("_").with_name(Path(words[0]).name)).is_file():
        words[0] = words[0] if Path(words[0]).is_file() else str(cell)
    return Target(_file(words[0]), arguments=words[1:])


def _launched(launcher: str, program: str, words: list[str], run: Run | None) -> Target:
    python = Path(program).with_name("python")
    if "/" in program and python.absolute().parent != Path(sys.executable).parent:
        raise BadInput(f"Give its Python as --python {python}, and name the launcher alone.")

    def is_an_option(word: str) -> bool:
        is_a_cell = run and word.isidentifier() and run.workload_path(word).is_file()
        return not (word.endswith(".py") or word in ("-m", "--module") or is_a_cell)

    options = list(takewhile(is_an_option, words))
    script, *arguments = words[len(options) :] or [""]
    if re.search(r"--(nnodes|num[-_]machines)[= ]0*([2-9]|1\d)", " ".join(options)):
        raise BadInput(SEVERAL_NODES)
    if not script or re.search(r"--no[-_]python", " ".join(options)):
        raise BadInput(f"Follow {Path(program).name} and its options with a Python file, or -m.")
    given = [launcher, *options]
    if script.startswith("-"):
        module, *arguments = arguments or [""]
        return Target(_module_file(module), arguments=arguments, module=module, launcher=given)
    path = str(_cell(script, run)) if run and script.isidentifier() else _file(script)
    return Target(path, arguments=arguments, launcher=given)


def _is_no_file(word: str) -> bool:
    return not word.endswith((".py", ".ipynb"))


def _module_file(name: str) -> str:
    """Return nothing for one that is not here: only the job's Python knows what is installed."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise BadInput(f"{name} is not a module's name. Write one such as -m package.train.")
    stem = Path(*name.split("."))
    files = (stem.with_suffix(".py"), stem / "__main__.py")
    return next((str(file.absolute()) for file in files if file.is_file()), "")


def _notebook(path: str, arguments: list[str]) -> Target:
    notebook = cells.read(path)
    own = notebook.metadata.get("slowbook", {}) if Path(path).name == KERNEL else {}
    return Target(
        path,
        "build" if own.get("is_a_function") else None,
        arguments,
        cells=cells.to_run(notebook),
        copy=Copy(*own["copy"]) if own else None,
    )


def _file(name: str) -> str:
    if not Path(name).is_file():
        raise BadInput(f"There is no Python file {name}. {FORMS}")
    return str(Path(name).absolute())


def _cell(name: str, run: Run) -> Path:
    if not run.workload_path(name).is_file():
        written = sorted(cell.stem for cell in run.workload_path("_").parent.glob("*.py"))
        raise BadInput(
            f"There is no workload {name}: run its %%workload cell first. {nearest(name, written)}"
        )
    return run.workload_path(name)
