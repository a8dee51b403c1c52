"""A whole diagnosis in one call, and its result."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pandas as pd
from IPython import get_ipython
from IPython.display import display

from slowbook.book import session
from slowbook.explain import wording
from slowbook.explain.results import TextResult
from slowbook.measure.arm import Arm
from slowbook.store import Run
from slowbook.worker.machine import devices
from slowbook_diagnose.cells.copying import KernelCopy
from slowbook_diagnose.diagnosis.pipeline import Pipeline, profiling_seconds
from slowbook_diagnose.pages import sections
from slowbook_diagnose.profile.context import Context

BUDGETS = {"cpu": 300, "cuda": 600}  # as in the notebook
PRECISION = 5.0


def run_diagnosis(
    job: Arm | str | os.PathLike[str] | Callable[..., Any],
    *,
    budget: float | None = None,
    device: str = "auto",
    allow_network: bool = False,
    runs_dir: str | os.PathLike[str] | None = None,
    reports_dir: str | os.PathLike[str] | None = None,
) -> "DiagnosisResult":
    """Find why a job is slow and test fixes for it, in a slowbook run of its own.

    `job` is a script or other target as `slowbook diagnose` takes it, an `Arm`, or a function that
    runs one step.
    """
    arm = job if isinstance(job, Arm) else Arm(job, "as it is")
    copying = arm.change(KernelCopy)
    if copying and device == "auto" and "torch" in sys.modules and devices.in_use() != "cpu":
        device = devices.in_use()
    given: dict[str, Any] = {"budget": budget, "device": device, "allow_network": allow_network}
    given |= {"runs_dir": runs_dir and os.fspath(runs_dir), "precision": PRECISION}
    given |= {"reports_dir": reports_dir and os.fspath(reports_dir)}
    given |= {"target": None if copying else arm.workload}
    rules = {"allow_network": "flag", "target": "text"}
    with (
        copying.measuring() if copying else nullcontext(),
        session.separate_run("diagnose", rules, given, BUDGETS) as state,
    ):
        run, early = session.active()[1], _early_words()
        context = Context(
            state.bench,
            precision=PRECISION / 100,
            has_budget=bool(budget),
            keep=state.keep,
            note=state.notes.__setitem__,
            not_run=state.not_run.__setitem__,
            tell=early,
        )
        pipeline = Pipeline(context, arm, profiling_seconds(run.budget))
        pipeline.screen()
        pipeline.check()
        pipeline.confirm()
        run.conclude(**pipeline.finding())
        early([])
        assert state.reports_dir
        report = os.path.relpath(state.reports_dir / f"{state.run.name}.html")
        return DiagnosisResult(state.run, report, pipeline.changed_cells(), pipeline.code())


def _early_words() -> Callable[[list[str]], None]:
    """Return a function that shows early results under the cell, until the answer replaces them."""
    if get_ipython() is None:
        return lambda lines: None
    handle = display(TextResult(), display_id=True)
    return lambda lines: handle.update(TextResult(*lines))


class DiagnosisResult:
    """The result of a diagnosis, with its `finding` as the run stores it.

    `cells` has each cell that the patch changes, by number. `code` is the whole fix as one cell,
    which a running notebook can run without losing what its variables hold.
    """

    def __init__(self, run: Run, report: str, cells: dict[int, str], code: str) -> None:
        self._run, self.report, self.finding = run, report, run.finding()
        self.headline, self.patch = self.finding["headline"], self.finding.get("patch")
        self.cells, self.code = cells, code

    @property
    def phases(self) -> pd.DataFrame:
        """A row for each phase, with its share of the time."""
        return pd.DataFrame(self.finding.get("time"))

    @property
    def lines(self) -> pd.DataFrame:
        """A row for each slow line, with its share of the time."""
        return pd.DataFrame(self.finding.get("lines"))

    @property
    def causes(self) -> pd.DataFrame:
        """A table with a row for each cause of slowness that was found."""
        return pd.DataFrame(self.finding["causes"])

    @property
    def levers(self) -> pd.DataFrame:
        """A row for each fix that was considered, with its outcome."""
        return pd.DataFrame(self.finding.get("tried"))

    def __repr__(self) -> str:
        lines = wording.headline_first(self.finding)
        return "\n".join([*lines, f"Report: {self.report}"])

    def _repr_html_(self) -> str:
        """Show the diagnosis under a notebook's cell."""
        return sections.under_a_cell(self._run, self.report)
