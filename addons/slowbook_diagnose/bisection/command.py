"""The command `slowbook bisect`."""

from typing import Any

from slowbook.cli.commands import run_notebook
from slowbook_diagnose.scripts.command import TARGET, add_job_options
from slowbook_diagnose.scripts.command import normalize_arguments as normalize_arguments

run_command = run_notebook


def add_to(commands: Any) -> None:
    """Add the `bisect` command to the argument parser."""
    bisect = commands.add_parser(
        "bisect", help="find the first slow commit or release", allow_abbrev=False
    )
    add = bisect.add_argument
    add("target", metavar="TARGET", help=TARGET)
    add("--good", required=True, metavar="REF", help="a fast commit, or release of torch")
    add("--bad", required=True, metavar="REF", help="a later one that is slow")
    add("--precision", metavar="PERCENT", help="the smallest slowdown to look for; default: 5")
    add("--steps", metavar="N", help="timed steps in a trial; default: chosen by a calibration run")
    add_job_options(bisect)
