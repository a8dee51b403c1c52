"""The command `slowbook diagnose`."""

import argparse
from typing import Any

from slowbook.cli.commands import run_notebook
from slowbook.records.findings import Named
from slowbook_diagnose.scripts.command import TARGET, TRACE, add_job_options, require_one_python
from slowbook_diagnose.scripts.command import normalize_arguments as normalize_arguments
from slowbook_diagnose.traces import reading
from slowbook_diagnose.traces.command import publish_traces


def add_to(commands: Any) -> None:
    """Add the `diagnose` command to the argument parser."""
    diagnose = commands.add_parser("diagnose", help="find why a job is slow", allow_abbrev=False)
    diagnose.add_argument("target", metavar="TARGET", help=TARGET + TRACE)
    add_job_options(diagnose)


def run_command(options: argparse.Namespace) -> int:
    """Run `slowbook diagnose`, on a trace or on a job."""
    if options.target and reading.is_a_trace(options.target):
        return publish_traces(options, [options.target])
    return run_notebook(options)


def check_parameters(values: Named) -> None:
    """Raise BadInput if the `diagnose` notebook is given more than one Python interpreter."""
    require_one_python("diagnose", values)
