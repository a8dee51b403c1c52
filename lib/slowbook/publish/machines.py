"""Build the index page's tables and plots of each machine's results for each notebook.

Results share a table only if they ran the same workloads on the same kind of device.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from slowbook import stock
from slowbook.records.findings import Named, Ratio, Summary
from slowbook.surveys.record import NOTEBOOKS, RELATED_CASE, Machine, NotebookResult, Survey

_TICKS = (0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 10)
_SPARSE_TICKS = (0.001, 0.01, 0.1, 1, 10, 100, 1000)
_MARGIN = 1.15  # around the ratios, on the plot's axis


@dataclass(frozen=True)
class Cell:
    """One notebook's result on one machine. It has a time ratio only if it has a workload hash."""

    verdict: str
    ratio: Ratio | None = None
    digest: str | None = None
    mechanism: str | None = None  # the verdict on the slowdown's suspected cause
    link: str | None = None
    error: str | None = None  # the last line of the error message


@dataclass
class Row:
    """One machine's results for the four notebooks."""

    machine: Machine
    source: str  # "survey" or "full runs"
    is_published: bool
    started: datetime
    cells: dict[str, Cell]  # by notebook
    doctor_problems: Sequence[str] = ()


@dataclass
class MachineTable:
    """A table of the machines that ran the same workloads on the same kind of device."""

    device_type: str
    digests: dict[str, str] = field(default_factory=dict)  # by notebook
    rows: list[Row] = field(default_factory=list)

    def accepts(self, row: Row) -> bool:
        """Say whether a machine's row has the same workloads and kind of device as this table."""
        return row.machine.device_type == self.device_type and all(
            self.digests.get(notebook, cell.digest) == cell.digest
            for notebook, cell in row.cells.items()
            if cell.digest
        )

    def verdicts(self, notebook: str) -> list[str]:
        """Return each machine's verdict for a notebook, such as "reproduced".

        Machines that did not run the original GitHub issue's own comparison are left out.
        """
        cells = (row.cells[notebook] for row in self.rows if notebook in row.cells)
        return [cell.verdict for cell in cells if cell.ratio and cell.verdict != RELATED_CASE]

    def plot(self) -> Named | None:
        """Return the data to plot each notebook's time ratios on a shared log axis, or None."""
        strips, values = [], [1.0]
        for notebook in NOTEBOOKS:
            cells = [(row, row.cells.get(notebook)) for row in self.rows]
            points = [(row, cell.ratio) for row, cell in cells if cell and cell.ratio]
            if not points:
                continue
            is_related, claim = not self.verdicts(notebook), stock.notebooks()[notebook].reported
            issue = claim["time_ratio"] if claim and not is_related else None
            strips.append(
                {"notebook": notebook, "points": points, "is_related": is_related, "issue": issue}
            )
            for _, ratio in points:
                values += filter(None, [issue, ratio["low"], ratio["time_ratio"], ratio["high"]])
        low, high = min(values) / _MARGIN, max(values) * _MARGIN

        def place(ratio: float) -> float:
            """Return a ratio's position on the logarithmic axis, in percent of the axis's width."""
            return round(100 * math.log(ratio / low) / math.log(high / low), 1)

        ticks = [t for t in (_TICKS if high / low < 20 else _SPARSE_TICKS) if low < t < high]
        return {"strips": strips, "place": place, "ticks": ticks} if strips else None


def survey_row(survey: Survey, is_published: bool) -> Row:
    """Convert one machine's survey to a row of the index page's table of machines."""
    cells = {n: _survey_cell(survey.notebooks[n]) for n in NOTEBOOKS if n in survey.notebooks}
    source = "quick survey" if survey.quick else "survey"
    return Row(survey.machine, source, is_published, survey.started, cells, survey.doctor.problems)


def _survey_cell(result: NotebookResult) -> Cell:
    """Return the table cell for one notebook of a survey."""
    if result.status != "finished" or not (result.main and result.workload_digest):
        lines = (result.error or "").strip().splitlines()
        verdict = "not run" if result.status == "finished" else result.status
        return Cell(verdict, error=lines[-1][:200] if lines else None)
    mechanism = result.mechanism.outcome if result.mechanism else None
    return Cell(result.main.verdict, result.main.ratio, result.workload_digest, mechanism)


def run_row(run: Summary, is_published: bool) -> Row:
    """Convert a finished run of one of the four survey notebooks to a machine row with one cell."""
    device = {"device_type": run["device"]["type"], "device": run["device"]["name"]}
    machine = Machine.model_validate({**(run["machine"] or {}), **device})
    main = run["leading"]["reported"] or run["leading"]["analogue"]
    cell = Cell(run["outcome"] or "not run", link=run["link"])
    if main and (digest := run["main_workload_digest"]):
        verdict = cell.verdict if main["role"] == "reported" else RELATED_CASE
        mechanism = (run["mechanism"] or {}).get("outcome") if main["role"] == "reported" else None
        cell = Cell(verdict, main, digest, mechanism, run["link"])
    started = datetime.fromisoformat(run["started"])
    return Row(machine, "full runs", is_published, started, {run["notebook"]: cell})


def tables(rows: Iterable[Row]) -> list[MachineTable]:
    """Group machines' rows into tables of comparable results, with the user's own tables first.

    If a machine has several results for a notebook, its latest is shown.
    """
    machine_tables: list[MachineTable] = []
    merged: dict[tuple[object, ...], Row] = {}
    # A survey has all four workload hashes, so surveys start the tables and single runs join them.
    for row in sorted(rows, key=lambda row: (len(row.cells), row.started), reverse=True):
        table = next((table for table in machine_tables if table.accepts(row)), None)
        if table is None:
            machine_tables.append(table := MachineTable(row.machine.device_type))
        table.digests |= {name: cell.digest for name, cell in row.cells.items() if cell.digest}
        later = merged.setdefault((id(table), row.machine, row.source, row.is_published), row)
        if later is row:
            table.rows.append(row)
        else:
            later.cells = row.cells | later.cells
    for table in machine_tables:
        table.rows.sort(key=lambda row: (row.is_published, row.machine.device, row.machine.torch))
    return sorted(machine_tables, key=lambda table: (table.rows[0].is_published, -len(table.rows)))
