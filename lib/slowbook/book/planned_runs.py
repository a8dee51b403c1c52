"""Work out which runs to make from notebooks, parameters and a grid. Nothing is measured."""

import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from slowbook.book import parameters, preflight
from slowbook.book.catalog import Notebook
from slowbook.book.parameter_files import GivenParameters
from slowbook.errors import BadInput
from slowbook.measure.interpreters import Interpreters
from slowbook.records.findings import GridPlace, Named
from slowbook.store import Run, find_runs, new_name

LARGEST_GRID = 1000


@dataclass(frozen=True)
class PlannedRun:
    """One notebook with one set of parameters, ready to be executed."""

    notebook: Notebook
    given: Named
    values: Named
    runs_dir: Path
    reports_dir: Path
    device: str  # a guess, if the parameter is "auto"
    budget: float
    grid: GridPlace | None = None

    @property
    def title(self) -> str:
        """The notebook's name, with this run's values of the parameters that a grid varies."""
        point = self.grid["point"] if self.grid else {}
        return " ".join([self.notebook.name, *(f"{name}={v}" for name, v in point.items())])

    def create_run(self) -> Run:
        """Create the folder for this run."""
        return Run.create(self.runs_dir, self.notebook.name, self.values, self.grid)


def plan(
    notebooks: Sequence[Notebook], given: GivenParameters, local: bool = True
) -> list[PlannedRun]:
    """Check all parameters, and plan a run for each notebook and combination of grid values."""
    count = len(notebooks) * math.prod(map(len, given.grid.values()))
    if count > LARGEST_GRID:
        raise BadInput(f"The grid has {count:,} runs, and the limit is {LARGEST_GRID:,}. Split it.")
    checked = [(book, _values(book, given), _axes(book, given)) for book in notebooks]
    plans = []
    with ExitStack() as stack:
        interpreters = Interpreters()
        stack.callback(interpreters.close)
        for book, shared, axes in checked:
            runs_dir, reports_dir = preflight.folders(shared)
            shared = {name: v for name, v in shared.items() if name not in parameters.FOLDERS}
            key = json.dumps([shared, axes], sort_keys=True).encode() + book.path.read_bytes()
            name, digest = new_name(f"{book.name}-grid"), hashlib.sha256(key).hexdigest()
            points = [
                dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())
            ]
            for number, point in enumerate(points):
                values = shared | point
                parameters.check_together(book.name, values)
                device = preflight.likely_device(
                    interpreters if local else None, book.rules, values
                )
                budget = preflight.budget_seconds(values, book.budgets, device.partition(":")[0])
                changed = {n: v for n, v in values.items() if n in given.values or n in point}
                place = GridPlace(
                    name=name, key=digest, points=len(points), number=number, point=point
                )
                where = (runs_dir, reports_dir, device, budget, place if axes else None)
                plans.append(PlannedRun(book, changed, values, *where))
    return plans


def resumed(plans: Sequence[PlannedRun]) -> tuple[list[PlannedRun], list[Run]]:
    """For `--resume`, split a parameter grid's runs into those left to do and those finished.

    Only the latest attempt at the same grid counts.
    """
    if not all(planned.grid for planned in plans):
        raise BadInput("--resume continues a grid. Give the same --grid or -f as before.")
    latest: dict[str, str] = {}
    finished: dict[tuple[str, int], Run] = {}
    for run in find_runs(plans[0].runs_dir) if plans[0].runs_dir.is_dir() else []:
        with suppress(BadInput, LookupError, TypeError):  # a damaged run is made again
            grid = cast(GridPlace, run.opening()["grid"])
            latest[grid["key"]] = max(latest.get(grid["key"], ""), grid["name"])
            if run.finding()["status"] == "finished":
                finished[grid["name"], grid["number"]] = run
    missing, done = [], []
    for planned in plans:
        grid = cast(GridPlace, planned.grid)
        grid = grid | {"name": latest.get(grid["key"], grid["name"])}
        if (grid["name"], grid["number"]) in finished:
            done.append(finished[grid["name"], grid["number"]])
        else:
            missing.append(replace(planned, grid=grid))
    return missing, done


def _values(book: Notebook, given: GivenParameters) -> Named:
    """Return a notebook's checked parameters: its defaults, overridden by the user's."""
    values = book.defaults | given.values
    return {name: _checked(book, given, name, value) for name, value in values.items()}


def _axes(book: Notebook, given: GivenParameters) -> dict[str, list[Any]]:
    """Return the validated list of values for each parameter that the grid varies."""
    axes = {n: [_checked(book, given, n, v) for v in listed] for n, listed in given.grid.items()}
    for name, listed in axes.items():
        where = f"{given.places[name]}: " if given.places[name] else ""
        if name in parameters.FOLDERS:
            raise BadInput(f"{where}A grid's runs share one {name}. Take it out of the grid.")
        if not listed or len(set(map(repr, listed))) < len(listed):
            raise BadInput(f"{where}Give {name} one or more values in the grid, each once.")
    return axes


def _checked(book: Notebook, given: GivenParameters, name: str, value: Any) -> Any:
    """Validate and convert one parameter's value. An error names the file and line that set it."""
    try:
        return parameters.check(book.name, book.rules, {name: value})[name]
    except BadInput as error:
        raise BadInput(
            f"{given.places[name]}: {error}" if given.places.get(name) else error
        ) from None
