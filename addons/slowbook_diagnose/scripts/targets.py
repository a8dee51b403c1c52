"""Find the script, module or notebook that a command's text runs."""

import os
import re
import shlex
import shutil
import sys
from itertools import dropwhile, takewhile
from pathlib import Path

from slowbook.errors import BadInput
from slowbook.measure.targets import FORMS, cell_file, existing_file
from slowbook.store import Run
from slowbook_diagnose.scripts import cells
from slowbook_diagnose.scripts.inside.ranks.starting import OTHER_LAUNCHER, SEVERAL_NODES
from slowbook_diagnose.scripts.inside.target import JobTarget

_TORCHRUN, _ACCELERATE = "torch.distributed.run", "accelerate.commands.launch"
_LAUNCHERS: dict[tuple[str, ...], str] = {
    ("torchrun",): _TORCHRUN,
    ("accelerate", "launch"): _ACCELERATE,
    ("accelerate-launch",): _ACCELERATE,
    **{("-m", name): name for name in (_TORCHRUN, "torch.distributed.launch", _ACCELERATE)},
}
_OTHER_LAUNCHERS = r"deepspeed|mpirun|mpiexec|srun|horovodrun"
_PYTHON = r"python[\d.]*"


def locate(text: str, run: Run | None) -> JobTarget:
    """Parse a command into a `JobTarget`, which says what script, module or notebook to run.

    A `%%workload` cell that was saved as a file runs in that file's folder.
    """
    target = _locate(text, run)
    path = Path(os.path.normpath(target.path))
    if run and path.is_relative_to(run.folder.resolve()) and not target.launcher:
        return target.replace(folder=str(path.parent))  # a cell that is run as a script
    return target


def _locate(text: str, run: Run | None) -> JobTarget:
    """Parse a command, such as "python train.py", into a `JobTarget`, or raise BadInput."""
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
        return JobTarget(_module_file(words[1]), arguments=words[2:], module=words[1])
    if not words or _is_no_file(words[0]):
        raise BadInput(f"It does not start with a Python file, a notebook or -m. {FORMS}")
    if words[0].endswith(".ipynb"):
        path = existing_file(words[0])
        return JobTarget(path, arguments=words[1:], cells=cells.to_run(cells.read(path)))
    if run and (cell := run.workload_path("_").with_name(Path(words[0]).name)).is_file():
        words[0] = words[0] if Path(words[0]).is_file() else str(cell)
    return JobTarget(existing_file(words[0]), arguments=words[1:])


def _launched(launcher: str, program: str, words: list[str], run: Run | None) -> JobTarget:
    """Return the `JobTarget` for a command that starts with a launcher, such as torchrun.

    `words` are the launcher's options, followed by the script and its arguments.
    """
    python = Path(program).with_name("python")
    if "/" in program and python.absolute().parent != Path(sys.executable).parent:
        raise BadInput(f"Give its Python as --python {python}, and name the launcher alone.")

    def is_an_option(word: str) -> bool:
        """Say whether a command-line word is part of the launcher's options, not the script."""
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
        return JobTarget(_module_file(module), arguments=arguments, module=module, launcher=given)
    path = str(cell_file(script, run)) if run and script.isidentifier() else existing_file(script)
    return JobTarget(path, arguments=arguments, launcher=given)


def _is_no_file(word: str) -> bool:
    """Say whether a word names neither a Python file nor a notebook."""
    return not word.endswith((".py", ".ipynb"))


def _module_file(name: str) -> str:
    """Return the path of a module's file in the working folder.

    Return an empty string if it is not there, since the module may be an installed one.
    """
    if not all(part.isidentifier() for part in name.split(".")):
        raise BadInput(f"{name} is not a module's name. Write one such as -m package.train.")
    stem = Path(*name.split("."))
    files = (stem.with_suffix(".py"), stem / "__main__.py")
    return next((str(file.absolute()) for file in files if file.is_file()), "")
