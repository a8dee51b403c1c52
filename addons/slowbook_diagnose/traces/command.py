"""What `slowbook diagnose` and `slowbook compare` do when they are given traces."""

import argparse
import os
from pathlib import Path

from slowbook.book import parameters
from slowbook.cli.commands import announce, set_options
from slowbook.errors import BadInput
from slowbook.store import project_folder
from slowbook_diagnose.traces import reading


def publish_traces(options: argparse.Namespace, paths: list[str]) -> int:
    """Diagnose one trace or compare two, write the report, and return the exit code."""
    if not all(map(reading.is_a_trace, paths)) or len(paths) != 1 + (options.command == "compare"):
        raise BadInput("Give compare just two traces, and no job; or give diagnose one.")
    own = {"command", "target", "targets", "json", *parameters.COMMON_RULES}
    for name in set_options(options, vars(options).keys() - own):
        raise BadInput(
            f"A trace is only read, so it takes no {name.replace('_', ' ')}. Leave that option "
            "out, or name the job itself."
        )
    from slowbook_diagnose.traces import report

    given = parameters.COMMON_DEFAULTS | set_options(options, parameters.COMMON_RULES)
    values = parameters.check("gpu_trace", parameters.COMMON_RULES, given)
    runs_dir = Path(values.pop("runs_dir", None) or project_folder() / "runs")
    reports_dir = Path(values.pop("reports_dir", None) or project_folder() / "reports")
    paths = [os.path.expanduser(path) for path in paths]
    return announce(options, [report.publish(paths, values, runs_dir, reports_dir)])
