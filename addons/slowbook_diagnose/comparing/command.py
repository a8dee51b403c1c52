"""The command `slowbook compare`."""

import argparse
from typing import Any

from slowbook.cli.commands import run_notebook
from slowbook_diagnose.scripts.command import TARGET, TRACE, add_job_options
from slowbook_diagnose.scripts.command import normalize_arguments as normalize_arguments
from slowbook_diagnose.traces import reading
from slowbook_diagnose.traces.command import publish_traces


def add_to(commands: Any) -> None:
    """Add the `compare` command to the argument parser."""
    compare = commands.add_parser("compare", help="time your own code", allow_abbrev=False)
    add = compare.add_argument
    add("targets", nargs="+", metavar="TARGET", help=f"{TARGET}{TRACE}. The first is the baseline")
    add("--vary", metavar="NAME=V1,V2", help="a variant for each value of a setting")
    add("--env", metavar="NAME=V1,V2", help="a variant for each value of an environment variable")
    add("--git", metavar="REF,REF", help="a variant for each commit; . is the working tree")
    add("--torch", dest="versions", metavar="V1,V2", help="a variant for each release of torch")
    add("--precision", metavar="PERCENT", help="the smallest difference that matters; default: 1")
    add("--fail-if-slower", metavar="PERCENT", help="exit 3 if past this limit, 4 if undecided")
    same = "exit 5 unless full runs show that every variant trains like the first"
    add("--require-same-training", action="store_true", help=same)
    add("--steps", metavar="N", help="timed steps in a trial; default: chosen by a calibration run")
    add(
        "--warmup",
        metavar="N",
        help="untimed steps before them; default: chosen by a calibration run",
    )
    add_job_options(compare, "the Python of every variant; or, if repeated, one variant in each")


def run_command(options: argparse.Namespace) -> int:
    """Run `slowbook compare`, on traces or on jobs."""
    if any(map(reading.is_a_trace, filter(None, options.targets))):
        return publish_traces(options, options.targets)
    return run_notebook(options)
