"""Measure, explain and publish PyTorch slowdowns. docs/reference.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slowbook.book.experiments import (
        compare,
        fit,
        profile,
        same_work,
        show,
        sweep,
        trace,
        try_step,
    )
    from slowbook.book.peeking import peek
    from slowbook.book.session import start
    from slowbook.errors import BadInput, SlowbookError, WorkloadError
    from slowbook.explain.runs import load_runs
    from slowbook.measure.arm import Arm
    from slowbook_diagnose.bisection.stages import Bisection
    from slowbook_diagnose.comparing.referee import referee
    from slowbook_diagnose.diagnosis.notebook import Diagnosis, gains
    from slowbook_diagnose.diagnosis.reporting.examination import analyse
    from slowbook_diagnose.diagnosis.whole import run_diagnosis
    from slowbook_diagnose.traces.diagnosis import read_trace
    from slowbook_diagnose.traces.notebook import compare_traces, show_timeline
    from slowbook_diagnose.traces.record import record_trace

__all__ = [
    "Arm",
    "BadInput",
    "Bisection",
    "Diagnosis",
    "SlowbookError",
    "WorkloadError",
    "analyse",
    "compare",
    "compare_traces",
    "fit",
    "gains",
    "load_runs",
    "peek",
    "profile",
    "read_trace",
    "record_trace",
    "referee",
    "run_diagnosis",
    "same_work",
    "show",
    "show_timeline",
    "start",
    "sweep",
    "trace",
    "try_step",
]


def __getattr__(name: str) -> Any:
    # On first use, so that the command line does not wait for pandas and seaborn.
    if name not in __all__:
        raise AttributeError(f"module 'slowbook' has no attribute {name!r}")
    from slowbook.errors import require_linux

    homes = {"Arm": "measure.arm", "start": "book.session", "load_runs": "explain.runs"}
    homes |= {"Diagnosis": "diagnose.notebook", "gains": "diagnose.notebook"}
    homes |= {"Bisection": "bisection.stages", "analyse": "diagnose.reporting.examination"}
    homes |= {"referee": "book.referee", "read_trace": "traces.diagnosis"}
    homes |= dict.fromkeys(("compare_traces", "show_timeline"), "traces.notebook")
    homes |= {"record_trace": "book.traces", "peek": "book.peeking"}
    homes |= {"run_diagnosis": "diagnose.whole"}
    homes |= dict.fromkeys(("BadInput", "SlowbookError", "WorkloadError"), "errors")
    home = homes.get(name, "book.experiments")
    if not home.startswith(("traces.", "explain.", "errors")):
        require_linux(f"slowbook.{name}")
    return getattr(importlib.import_module(f"slowbook.{home}"), name)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext slowbook` gives any notebook the magics `%%diagnose` and `%%workload`."""
    from slowbook.errors import require_linux

    require_linux("Measuring a cell")
    importlib.import_module("slowbook.book.session").load_extension()
    importlib.import_module("slowbook_diagnose.diagnosis.magic").register(shell)


def __dir__() -> "list[str]":
    return __all__
