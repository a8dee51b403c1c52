"""Connect a run to its Jupyter kernel: the `%%workload` magic, progress, and cell events."""

import keyword
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from IPython import get_ipython
from IPython.display import display

from slowbook import parts, redaction
from slowbook.errors import BadInput
from slowbook.measure.progress import Show
from slowbook.store import Run, write_atomically
from slowbook.worker import packages

INTERRUPTED = "KeyboardInterrupt: the cell was stopped. Finished trials are kept in the run."
# papermill heads the cell that it injects with this comment, as the notebooks do their own.
PARAMETERS = "# Parameters"

_hooks: dict[str, Callable[[Any], None]] = {}


def attach(
    on_workload: Callable[[str, str], None],
    on_parameters: Callable[[], None],
    on_error: Callable[[BaseException], None],
    remarks: Sequence[dict[str, Any]],
) -> None:
    """Register `%%workload`, and callbacks for when the parameters cell runs or any cell fails.

    `remarks` are dicts that cells add to, such as the run's caveats. A cell's entries are removed
    when that cell is run again.
    """
    shell = get_ipython()
    if shell is None:
        return
    added_by: dict[str, list[tuple[dict[str, Any], str]]] = {}
    before: list[dict[str, Any]] = [{} for _ in remarks]

    def workload(line: str, cell: str) -> None:
        """Save this cell as a file that variants can name. The Jupyter kernel never runs it."""
        on_workload(line.strip(), cell)

    def before_cell(cell: Any) -> None:
        """Before a cell runs again, remove the caveats and answers that it added last time."""
        for remark, key in added_by.pop(cell.cell_id or cell.raw_cell, ()):
            remark.pop(key, None)
        before[:] = map(dict, remarks)

    def after_cell(result: Any) -> None:
        """Record the caveats and answers that a cell added, and call the matching callback.

        There is one callback for a cell that failed, and one for the parameters cell.
        """
        if result is None:
            return
        added_by[result.info.cell_id or result.info.raw_cell] = [
            (remark, key)
            for remark, earlier in zip(remarks, before, strict=True)
            for key in remark
            if remark[key] != earlier.get(key)
        ]
        if error := result.error_before_exec or result.error_in_exec:
            on_error(error)
        elif result.info.raw_cell.startswith(PARAMETERS):
            on_parameters()

    shell.register_magic_function(workload, "cell")
    shell.set_custom_exc((KeyboardInterrupt,), _show_interrupt)
    for event, hook in {"pre_run_cell": before_cell, "post_run_cell": after_cell}.items():
        if event in _hooks:
            shell.events.unregister(event, _hooks[event])
        _hooks[event] = hook
        shell.events.register(event, hook)


def _show_interrupt(shell: Any, kind: type, error: Any, frames: Any, tb_offset: Any = None) -> None:
    """Show an interrupt as one line if slowbook was running, and otherwise as a traceback."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(frames))
    if any(name.partition(".")[0] in packages.FOLDERS for name in modules):
        error._render_traceback_ = lambda: [INTERRUPTED]
    shell.showtraceback((kind, error, frames), tb_offset=tb_offset)


def write_workload(run: Run, name: str, source: str) -> None:
    """Save a `%%workload` cell as a file in the run's folder, with the bundled modules it uses."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise BadInput("Give the workload a one-word name, as in `%%workload training`.")
    if name in sys.stdlib_module_names or name in ("torch", "numpy", "PIL"):
        raise BadInput(f"A workload called {name} would hide that module. Call it my_{name}.")
    write_atomically(run.workload_path(name), as_file(name, source))
    for part, text in parts.sources().items():
        if part in source and not run.workload_path(part).exists():
            write_atomically(run.workload_path(part), text)


def as_file(name: str, source: str) -> str:
    """Return the text of a `%%workload` cell's file.

    A comment replaces the magic, so that a traceback's line numbers match the cell's.
    """
    return f"# %%workload {name}\n{source}"


def progress_line(run: Run, watched: bool) -> Show:
    """Return a function that shows one line of progress, in the terminal or under the cell."""
    if watched:
        return lambda text: write_atomically(run.progress_path, redaction.redactor()(text))
    if get_ipython() is None:
        return lambda text: None
    handle = display({"text/plain": ""}, raw=True, display_id=True)
    return lambda text: handle.update({"text/plain": text}, raw=True)
