"""Settle the folders, device, interpreters and budget before anything is measured."""

import os
import shutil
from pathlib import Path

from slowbook.errors import BadInput, WorkloadError
from slowbook.measure.interpreters import Interpreters
from slowbook.publish.ownership import require_own_page
from slowbook.records.findings import Named
from slowbook.records.machine import Facts
from slowbook.store import REPORT_PREFIX_VARIABLE, project_folder, require_writable

DEFAULT_BUDGET_SECONDS = 60.0
QUICK_BUDGET_SECONDS = 15.0
CEILING_FACTOR = 5  # times the usual budget, which a slow or busy machine may need


def folders(values: Named) -> tuple[Path, Path]:
    """Return the folders for runs and reports, after checking that both can be written."""
    home = project_folder()
    runs = Path(values.get("runs_dir") or home / "runs")
    reports = Path(values.get("reports_dir") or home / "reports")
    require_writable(runs, "--runs, or the parameter runs_dir")
    require_writable(reports, "--reports, or the parameter reports_dir")
    require_own_page(reports / "index.html")
    if prefix := os.environ.get(REPORT_PREFIX_VARIABLE):
        require_writable(Path(f"{prefix}name").parent, REPORT_PREFIX_VARIABLE)
    return runs, reports


def probe_interpreter(interpreters: Interpreters, python: str, device: str) -> Facts:
    """Return a Python interpreter's torch build and hardware details.

    Raise BadInput if the interpreter cannot import torch or use the device.
    """
    try:
        facts = interpreters.probe(device, python)[1]
    except (BadInput, WorkloadError) as error:
        raise BadInput(f"Cannot use the interpreter {python}. {error}") from None
    if not facts.build.torch:
        raise BadInput(f"{python} cannot import torch. Install it there, or name another python.")
    return facts


def check_machine(interpreters: Interpreters, rules: Named, values: Named) -> tuple[str, Facts]:
    """Return the device to measure on, and a description of the machine.

    Raise BadInput if a Python interpreter named in the parameters cannot use that device.
    """
    device, facts = interpreters.probe(values["device"])
    for name in (name for name, rule in rules.items() if rule == "interpreters"):
        for python in values[name]:
            probe_interpreter(interpreters, python, device)
    interpreters.close(keep_own=True)
    return device, facts


def likely_device(interpreters: Interpreters | None, rules: Named, values: Named) -> str:
    """Return the device that a run will probably use.

    This imports torch only if that could reveal bad input. `interpreters` is None for a run on
    another machine.
    """
    named = any(values[name] for name, rule in rules.items() if rule == "interpreters")
    if interpreters and (named or values["device"].startswith("cuda")):
        return check_machine(interpreters, rules, values)[0]
    if values["device"] != "auto":
        return values["device"]
    return "cuda:0" if shutil.which("nvidia-smi") else "cpu"


def budget_seconds(values: Named, budgets: Named, device_type: str) -> float:
    """Return a run's time budget in seconds: the user's, or else the default for the device."""
    usual = budgets.get(device_type, DEFAULT_BUDGET_SECONDS)
    return values.get("budget") or (QUICK_BUDGET_SECONDS if values.get("quick") else usual)


def ceiling_seconds(values: Named, budget: float) -> float:
    """Return the most seconds that a run may spend measuring.

    The user's own budget, or a quick run's, is a hard limit. A default budget may be exceeded up to
    `CEILING_FACTOR` times.
    """
    return budget if values.get("budget") or values.get("quick") else CEILING_FACTOR * budget
