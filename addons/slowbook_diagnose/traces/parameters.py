"""Parameters that name a trace."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from slowbook.book.parameters import text_or_none
from slowbook.records.findings import Named
from slowbook.store import Run, project_folder
from slowbook_diagnose.traces import reading


def trace_path(value: Any) -> str | None:
    """Validate a notebook parameter that names a trace file or folder, and return its path.

    A path that does not exist is also looked up in the project's folder. Return None for an empty
    value.
    """
    if not (text := text_or_none(os.fspath(value) if isinstance(value, os.PathLike) else value)):
        return None
    path = os.path.expanduser(text)
    in_the_project = str(project_folder() / path)
    path = path if os.path.exists(path) or not os.path.exists(in_the_project) else in_the_project
    reading.files(path)
    return path


def hide_folders(run: Run, rules: Named, values: Named) -> None:
    """Keep the folders of the run's traces out of its report."""
    run.add_private_words(trace_folders(values.get(n) for n in rules if rules[n] == "trace"))


def trace_folders(paths: Iterable[str | None]) -> dict[str, str]:
    """Map the folder of each absolute trace path to "<traces>", which replaces it in reports."""
    folders = {str(Path(path).parent) for path in paths if path and Path(path).is_absolute()}
    return dict.fromkeys(folders - {"/", str(Path.cwd())}, "<traces>")
