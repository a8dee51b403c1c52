"""What `slowbook diagnose` and `slowbook compare` do when they are given traces."""

import argparse
import os
from pathlib import Path

from slowbook.book import parameters
from slowbook.cli.commands import given_options, print_findings
from slowbook.errors import BadInput
from slowbook.store import project_folder
from slowbook_diagnose.traces import reading


def publish_traces(options: argparse.Namespace, paths: list[str]) -> int:
    """Diagnose one trace or compare two, write the report, and return the exit code."""
    wanted = 2 if options.command == "compare" else 1
    if not all(map(reading.is_a_trace, paths)) or len(paths) != wanted:
        raise BadInput("Give compare just two traces, and no job; or give diagnose one.")
    allowed = {"command", "target", "targets", "json", *parameters.COMMON_RULES}
    for name in given_options(options, vars(options).keys() - allowed):
        raise BadInput(
            f"A trace is only read, so it takes no {name.replace('_', ' ')}. Leave that option "
            "out, or name the job itself."
        )
    from slowbook_diagnose.traces import report

    given = parameters.COMMON_DEFAULTS | given_options(options, parameters.COMMON_RULES)
    values = parameters.check("gpu_trace", parameters.COMMON_RULES, given)
    runs_dir = Path(values.pop("runs_dir", None) or project_folder() / "runs")
    reports_dir = Path(values.pop("reports_dir", None) or project_folder() / "reports")
    paths = [os.path.expanduser(path) for path in paths]
    return print_findings(options, [report.publish(paths, values, runs_dir, reports_dir)])
