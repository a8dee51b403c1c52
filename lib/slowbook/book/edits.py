"""Detect whether a run's workload cells differ from those of the bundled notebook."""

import difflib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from slowbook import stock
from slowbook.measure.trials import Experiment
from slowbook.records.findings import Edit
from slowbook.store import Run


def describe_edits(
    notebook: str, run: Run, experiments: Iterable[Experiment]
) -> tuple[list[Edit], str | None]:
    """Return a diff of each `%%workload` cell that the user edited, and one hash of those cells."""
    shipped = {name: _lines(text) for name, text in stock.workloads(notebook).items()}
    measured = {
        Path(path).stem: lines
        for experiment in experiments
        for path, text in experiment.sources.items()
        if Path(path).parent == run.workload_path("_").parent
        # A workload counts as edited if any experiment ran edited text.
        if (lines := _lines(text.partition("\n")[2])) != shipped.get(Path(path).stem, lines)
        or not shipped
    }
    diffs = {
        name: difflib.unified_diff(shipped[name], lines, "as shipped", "as run", n=2, lineterm="")
        for name, lines in measured.items()
        if shipped
    }
    digest = hashlib.sha256(json.dumps(measured, sort_keys=True).encode()).hexdigest()[:12]
    edits = [Edit(workload=name, diff="\n".join(diff)) for name, diff in diffs.items()]
    return edits, digest if measured else None


def _lines(text: str) -> list[str]:
    """Split a text into lines, without trailing spaces."""
    return [line.rstrip() for line in text.strip().splitlines()]
