"""Run a script, a module or a notebook once, as the user would."""

import importlib.util
import os
import runpy
import sys
from collections.abc import Callable

from slowbook.worker import stacks
from slowbook.worker.process import imports
from slowbook.worker.process.failures import BadSetting
from slowbook_diagnose.scripts.inside.target import JobTarget


def as_launched(target: JobTarget, command: list[str]) -> JobTarget:
    """Return what a rank is to run, from the arguments that its launcher gave to Python."""
    if command[0] == "-m":
        return JobTarget(target.path, arguments=command[2:], module=command[1])
    return JobTarget(os.path.abspath(command[0]), arguments=command[1:])


def run(target: JobTarget, on_start: Callable[[], object]) -> None:
    """Run the job's script, module or notebook.

    `on_start` is called at the point from which elapsed time counts as the job's, not slowbook's.
    """
    if not target.copy:
        on_start()
    sys.argv = [target.path, *target.arguments]
    if target.launcher:
        _run_launcher(target.launcher, ["-m", target.module] if target.module else [target.path])
        return
    folder = os.getcwd() if target.module else os.path.dirname(os.path.realpath(target.path))
    sys.path.insert(0, folder)
    imports.unload_shadowing_modules()
    if target.module:
        _run_module(target.module)
    elif target.cells is not None:
        _run_notebook(target, on_start)
    else:
        runpy.run_path(target.path, run_name="__main__")


def _run_launcher(launcher: list[str], script: list[str]) -> None:
    """Run a launcher such as torchrun, in this process."""
    sys.argv[:1] = launcher + script
    try:
        main = importlib.import_module(launcher[0]).main
    except ImportError as error:
        message = "{} cannot start that launcher: {}. Name the job's Python with --python."
        raise BadSetting(message.format(sys.executable, error)) from None
    main()


def _run_module(name: str) -> None:
    """Run a module as `python -m` would."""
    spec = importlib.util.find_spec(name.partition(".")[0])
    if spec is None:
        raise BadSetting(
            f"There is no module {name} in this folder, or in {sys.executable}. Start slowbook in "
            "the folder where you run it, or name its Python with --python."
        )
    # Even if it is installed, its lines are the ones to show.
    stacks.claim(spec.submodule_search_locations or [spec.origin or name])
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_notebook(target: JobTarget, on_start: Callable[[], object]) -> None:
    """Run all of a notebook's cells in IPython.

    If `target` has a copy of a Jupyter kernel's variables, load those and run only the last cell.
    """
    if importlib.util.find_spec("IPython") is None:
        raise BadSetting(
            "A notebook's cells are run by IPython, which the job's Python lacks. Install it with: "
            f"{sys.executable} -m pip install ipython"
        )
    from slowbook_diagnose.scripts.inside.notebook import Shell

    os.environ["MPLBACKEND"] = "Agg"
    cells = target.cells or []
    if target.copy:
        shell = Shell.start()
        target.copy.restore(target, shell.user_ns)
        on_start()  # only now, since in Jupyter the cell would not wait for imports or the copy
        shell.run_cells(target.path, cells[-1:], first=len(cells))
    else:
        os.chdir(os.path.dirname(target.path))
        Shell.start().run_cells(target.path, cells)
