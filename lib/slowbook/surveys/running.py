"""Run a survey: `doctor`, and then the opening cells of each of the four notebooks."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import nbformat

from slowbook.book import catalog, execute, preflight
from slowbook.book.planned_runs import PlannedRun
from slowbook.book.state import environment_of
from slowbook.book.watch import watching
from slowbook.errors import BadInput
from slowbook.explain import wording
from slowbook.measure import device_lock
from slowbook.measure.interpreters import Interpreters
from slowbook.quantities import duration
from slowbook.records.findings import Named
from slowbook.records.machine import Facts
from slowbook.store import Run, require_writable, write_atomically
from slowbook.surveys import extracting, record

LAST_CELL_TAG = "end-of-survey"
TOTAL_SECONDS = {"cpu": 360.0, "cuda": 600.0}
# What a notebook's budget does not cover: starting its Jupyter kernel, drawing, and its last trial.
OVERHEAD_SECONDS = 18.0
STOPPING_SECONDS = 10.0  # to end a notebook that has run out of time, and write the file


def run_survey(
    values: Named, output: Path, keep: Path | None, say: Callable[[str], None]
) -> record.Survey:
    """Run the machine checks and four short notebooks, and write their results to `output`.

    Ctrl-C writes what has been measured so far. `values` has the parameters `device`, `quick` and
    `budget`, which is for the whole survey. The notebooks' runs are stored in `keep`, or else
    dropped.
    """
    began, started = time.monotonic(), datetime.now(UTC)
    _require_no_other_file(output)
    if keep:
        require_writable(keep, "--keep")
    with closing(Interpreters()) as interpreters:
        device, facts = preflight.check_machine(interpreters, {}, values)
    seconds = values["budget"] or TOTAL_SECONDS[facts.device.type]
    most_seconds = max(seconds, TOTAL_SECONDS[facts.device.type])
    fell_back = values["device"] == "auto" and device == "cpu"
    where = wording.device(wording.device_name(facts.device), fell_back)
    say(f"Measuring on {where} with torch {facts.build.torch}, for up to {duration(seconds)}.")
    runs: dict[str, Run] = {}
    with tempfile.TemporaryDirectory(prefix="slowbook-") as scratch:
        notebooks = [_shortened(name, Path(scratch)) for name in ("doctor", *record.NOTEBOOKS)]
        given = {"device": device, "quick": values["quick"]}
        given |= {"runs_dir": str(keep or scratch), "reports_dir": scratch}
        spent = time.monotonic() - began

        def write() -> record.Survey:
            """Write the survey file from the runs so far, and return the survey."""
            survey = _gathered(runs, facts, started, time.monotonic() - began, values["quick"])
            write_atomically(output, survey.as_json())
            say(f"Wrote {output}")
            return survey

        try:
            with device_lock.hold(device, "survey", say):
                origin = time.monotonic() - spent  # waiting for the device does not count
                _run_each(notebooks, given, origin + seconds, origin + most_seconds, runs, say)
        except KeyboardInterrupt:
            if runs and not output.exists():  # a partial survey must not replace an earlier one
                write()
            raise
        return write()


def _require_no_other_file(output: Path) -> None:
    """Raise BadInput if `output` cannot be written, or is an existing file that is not a survey."""
    require_writable(output.parent, "--output")
    try:
        if output.exists():
            record.read(output)
    except BadInput:
        raise BadInput(
            f"{output} exists and is not a survey, so it is left as it is. Name another file "
            "with --output."
        ) from None


def _shortened(name: str, folder: Path) -> catalog.Notebook:
    """Copy a bundled notebook into `folder`, ending it after the cell tagged "end-of-survey"."""
    content = nbformat.read(catalog.BUNDLED / f"{name}.ipynb", as_version=4)
    for number, cell in enumerate(content.cells):
        if LAST_CELL_TAG in cell.metadata.get("tags", []):
            content.cells[number + 1 :] = [nbformat.v4.new_code_cell("run.conclude()")]
    content.cells.insert(0, nbformat.v4.new_code_cell("%xmode Plain"))  # for short tracebacks
    nbformat.write(content, folder / f"{name}.ipynb")
    return catalog.read(folder / f"{name}.ipynb")


def _run_each(
    notebooks: list[catalog.Notebook],
    given: Named,
    planned_end: float,
    latest_end: float,
    runs: dict[str, Run],
    say: Callable[[str], None],
) -> None:
    """Run the notebooks one after another, and add each one's run to `runs` as it starts."""
    for number, notebook in enumerate(notebooks):
        now, notebooks_left = time.monotonic(), len(notebooks) - number
        planned = _planned(notebook, given, budget_of_next(planned_end - now, notebooks_left))
        time_limit = time_limit_of_next(latest_end - now, notebooks_left)
        say(f"[{number + 1}/{len(notebooks)}] {notebook.name}")
        run = runs[notebook.name] = planned.create_run()
        with watching(run.progress_path, run.news_path):
            execute.execute(planned, run, alone=False, time_limit=time_limit)
        if run.finding()["status"] != "finished":
            say(f"{notebook.name} failed. The survey keeps its error, and goes on.")


def budget_of_next(seconds_left: float, notebooks_left: int) -> float:
    """Return the next notebook's seconds to measure: an equal share of the rest, less overhead."""
    return max(1.0, round(seconds_left / notebooks_left - OVERHEAD_SECONDS, 0))


def time_limit_of_next(seconds_left: float, notebooks_left: int) -> float:
    """Return the seconds after which the survey's next notebook is stopped.

    It gets twice as much of the remaining time as each later notebook, less the time to stop it.
    """
    return 2 * seconds_left / (notebooks_left + 1) - STOPPING_SECONDS


def _planned(notebook: catalog.Notebook, given: Named, budget: float) -> PlannedRun:
    """Return the plan to run one of the survey's notebooks, with `budget` seconds to measure."""
    given = given | {"budget": budget}
    if "interpreters" in notebook.rules:  # so that it installs no other release of torch
        given["interpreters"] = [sys.executable]
    folders = Path(given["runs_dir"]), Path(given["reports_dir"])
    values = notebook.defaults | given
    del values["runs_dir"], values["reports_dir"]
    return PlannedRun(notebook, given, values, *folders, given["device"], budget)


def _gathered(
    runs: dict[str, Run], facts: Facts, started: datetime, seconds: float, quick: bool
) -> record.Survey:
    """Build the survey from the notebooks' runs."""
    environment = environment_of(facts)
    # Environment variables may hold anything, so they stay out.
    described = wording.facts(environment | {"variables": {}})
    return record.Survey(
        slowbook_survey=1,
        started=started.replace(microsecond=0),
        seconds=round(seconds),
        quick=quick,
        machine=record.Machine.model_validate(
            {
                "id": environment["machine_id"],
                "device_type": facts.device.type,
                "device": extracting.name(facts.device.name),
                "cores": facts.usable_cores,
                "torch": extracting.name(str(facts.build.torch)),
            }
        ),
        environment={name: extracting.name(value) for name, value in described.items()},
        doctor=extracting.doctor_result(runs["doctor"]),
        notebooks={
            name: extracting.notebook_result(run) for name, run in runs.items() if name != "doctor"
        },
    )
