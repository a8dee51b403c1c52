"""Run a notebook's cells in IPython. This file is loaded only for a notebook."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from slowbook.records.location import CELL
from slowbook.worker.process import scratch
from slowbook_diagnose.scripts.inside import sources

# The job's Python has its packages already, and every launch would install them again.
_INSTALLING = re.compile(r"\b(pip3?|conda|mamba|micromamba|apt|apt-get) .*\binstall\b")
_SHOWING = ("matplotlib", "tensorboard", "autoreload", "aimport", "pdb", "debug", "timeit")


class Shell(InteractiveShell):
    """An IPython shell that stops at the first error, and skips installs and displays."""

    _error: BaseException | None = None

    @classmethod
    def start(cls) -> "Shell":
        """Create the IPython shell that runs a notebook's cells, with its history switched off."""
        # The history's thread would be taken for one of the job's.
        config = Config({"HistoryManager": {"enabled": False}})
        shell = cls.instance(
            ipython_dir=scratch.folder(), ast_node_interactivity="none", config=config
        )
        shell.input_transformers_cleanup.clear()  # they would drop leading lines, and renumber
        return shell

    def run_cells(self, path: str, cells: Iterable[str], first: int = 1) -> None:
        """Run notebook cells in order, and raise the first error.

        Each cell's code gets a file name made of the notebook's path and the cell's number.
        """
        for number, source in enumerate(cells, start=first):
            name = f"{path}{CELL}{number}"
            self.compile.get_code_name = lambda *_, name=name: name
            result = self.run_cell(sources.of_a_cell(name, source))
            error = self._error or result.error_before_exec or result.error_in_exec
            if error:
                raise error

    def safe_execfile_ipy(self, fname: str, *arguments: Any, **options: Any) -> None:
        """Run a file for `%run`. For a notebook, each cell's code is named by its cell number."""
        if not str(fname).endswith(".ipynb"):
            return super().safe_execfile_ipy(fname, *arguments, **options)
        with open(fname, "rb") as file:
            cells = json.load(file)["cells"]
        texts = ("".join(c["source"]) if c["cell_type"] == "code" else "" for c in cells)
        self.run_cells(os.path.abspath(fname), texts)

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        """Run a line magic, unless it is unknown or only installs or displays something."""
        is_an_extension = magic_name in ("load_ext", "reload_ext")
        subject = line.strip() if is_an_extension else magic_name
        if subject in (*_SHOWING, "slowbook") or _INSTALLING.search(magic_name + " " + line):
            return None
        if is_an_extension:
            with contextlib.suppress(ImportError):
                self.extension_manager.load_extension(subject)
        elif self.find_line_magic(magic_name):
            return super().run_line_magic(magic_name, line, _stack_depth + 2)
        return None

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        """Run a cell magic, unless it is unknown or installs something."""
        if self.find_cell_magic(magic_name) and not _INSTALLING.search(cell):
            return super().run_cell_magic(magic_name, line, cell)
        return None

    def system(self, cmd: str) -> None:
        """Run a `!` command, and print its output."""
        print(*self.getoutput(cmd, depth=1), sep="\n")

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        """Run a shell command and return its output, unless it installs something."""
        return super().getoutput("true" if _INSTALLING.search(cmd) else cmd, split, depth + 1)

    def showtraceback(self, *arguments: Any, **options: Any) -> None:
        """Save a cell's exception for `run_cells` to raise, instead of printing its traceback."""
        self._error = self._error or sys.exc_info()[1]

    def _update_code_co_name(self, code: Any) -> Any:
        """Leave a cell's code named `<module>`. IPython 7.34 would rename it for its debugger."""
        return code

    def init_virtualenv(self) -> None:
        """Do nothing. IPython would add slowbook's own packages to the job's path."""
