"""Describe the user's job: which script, module, notebook or function slowbook is to run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slowbook.records.codec import Message
from slowbook.worker.process import imports
from slowbook.worker.process.job import Job, Runner, Target


@dataclass
class KernelVariables(Message):
    """A running notebook's variables, on which one cell or one function is run."""

    path: str
    search_path: list[str]
    names: list[str]  # the names of all the notebook's variables, which a fix must leave alone

    def restore(self, target: JobTarget, variables: dict[str, Any]) -> None:
        """Load the saved Jupyter kernel's variables into the namespace `variables`."""
        raise NotImplementedError

    def function_runner(self, job: Job) -> Runner:
        """Return the runner for a job that is a function copied from a Jupyter kernel."""
        raise NotImplementedError


@dataclass
class JobTarget(Target):
    path: str
    function: str | None = None  # None for a script
    arguments: Sequence[str] = ()
    folder: str = ""  # the job's working folder
    module: str | None = None  # what `python -m` would be given; if installed, it has no path
    cells: list[str] | None = None  # a notebook's cells, as plain Python
    launcher: list[str] | None = None  # the module that starts the ranks, and its options
    copy: KernelVariables | None = None  # if given, only the last cell is run

    @classmethod
    def of(cls, target: Target) -> JobTarget:
        """Convert the library's general description of what to run into a `JobTarget`."""
        return cls(**vars(target))

    def source(self) -> str:
        """Return the text of the script, or of the notebook's cells."""
        if self.cells is not None or not self.path:
            return "\n".join(self.cells or ())
        return super().source()

    def runner(self, job: Job) -> Runner | None:
        """Return the object that runs the job: a script, or a function copied from a notebook.

        Return None for a job given as `FILE.py:build`, which needs no special runner.
        """
        if not self.function:
            return imports.load("slowbook_diagnose.scripts.inside.script:Script")(job)
        return self.copy.function_runner(job) if self.copy else None
