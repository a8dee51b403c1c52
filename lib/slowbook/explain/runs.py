"""Load stored runs into one data frame."""

import os
import warnings
from pathlib import Path

import pandas as pd

from slowbook.errors import BadInput
from slowbook.records.findings import Named
from slowbook.store import Run, find_runs, project_folder


def load_runs(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Return a row for each comparison of each run in these folders, or in `runs`.

    A run with no comparison gets one row. Parameters are the columns `parameter_NAME`. A run
    that cannot be read is named in a warning, and left out.
    """
    usual = project_folder() / "runs"
    runs = (run for folder in folders or [usual] for run in find_runs(Path(folder)))
    rows = []
    for run in dict.fromkeys(runs):
        try:
            rows += _rows(run)
        except (BadInput, LookupError, TypeError, ValueError, AttributeError) as error:
            warnings.warn(f"Skipped {run.folder}: {error}", stacklevel=2)
    return pd.DataFrame(rows)


def _rows(run: Run) -> list[Named]:
    """Return a row for each of a run's comparisons, or one row if it has none."""
    opened, finding = run.opening(), run.finding()
    grid = opened.get("grid")
    shared = {
        "run": run.name,
        "started": pd.Timestamp(opened["started"]),
        "grid": grid and grid["name"],
        **{name: dict(finding)[name] for name in ("notebook", "status", "quick", "outcome")},
        "device_type": finding["device"]["type"],
        "device": finding["device"]["name"],
        **{f"parameter_{name}": value for name, value in finding["parameters"].items()},
    }
    return [{**shared, **row} for row in finding["comparisons"]] or [shared]
