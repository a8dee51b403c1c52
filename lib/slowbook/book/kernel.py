"""What ties a run to the kernel that it lives in: the magic, progress and failed cells."""

import keyword
import sys
from collections.abc import Callable
from typing import Any

from IPython import get_ipython
from IPython.display import display

from slowbook.errors import BadInput
from slowbook.measure.progress import Show
from slowbook.store import Run, write_atomically

_hooks: list[Callable[[Any], None]] = []


def attach(run: Run, on_error: Callable[[BaseException], None]) -> None:
    """Make `%%workload` write into this run, and report any cell's failure to it."""
    shell = get_ipython()
    if shell is None:
        return

    def workload(line: str, cell: str) -> None:
        """Write this cell to a file that arms can name. The kernel never runs it."""
        write_workload(run, line.strip(), cell)

    def after_cell(result: Any) -> None:
        if result is not None and (error := result.error_before_exec or result.error_in_exec):
            on_error(error)

    shell.register_magic_function(workload, "cell")
    while _hooks:
        shell.events.unregister("post_run_cell", _hooks.pop())
    _hooks.append(after_cell)
    shell.events.register("post_run_cell", after_cell)


def write_workload(run: Run, name: str, source: str) -> None:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise BadInput("Give the workload a one-word name, as in `%%workload training`.")
    if name in sys.stdlib_module_names or name in ("torch", "numpy", "PIL"):
        raise BadInput(f"A workload called {name} would hide that module. Call it my_{name}.")
    # In place of the magic's line, so that a traceback's line numbers are the cell's.
    write_atomically(run.workload_path(name), f"# %%workload {name}\n{source}")


def progress_line(run: Run, watched: bool) -> Show:
    """Return a way to show one changing line: to the watching command, or under the cell."""
    if watched:
        return lambda text: write_atomically(run.progress_path, text)
    if get_ipython() is None:
        return lambda text: None
    handle = display({"text/plain": ""}, raw=True, display_id=True)
    return lambda text: handle.update({"text/plain": text}, raw=True)
