"""The command `slowbook bisect`."""

import argparse
from typing import Any

from slowbook.cli.commands import run_notebook
from slowbook.cli.options import REPEATED, add_measuring_options
from slowbook_diagnose.scripts.command import NETWORK, TARGET
from slowbook_diagnose.scripts.command import tidy as tidy


def add_to(commands: Any) -> None:
    bisect = commands.add_parser(
        "bisect", help="find the first slow commit or release", allow_abbrev=False
    )
    add = bisect.add_argument
    add("target", metavar="TARGET", help=TARGET)
    add("--good", required=True, metavar="REF", help="a fast commit, or release of torch")
    add("--bad", required=True, metavar="REF", help="a later one that is slow")
    add("--set", dest="settings", metavar="NAME=VALUE", help="a setting of the target", **REPEATED)
    add("--python", dest="interpreters", metavar="PATH", help="the job's own Python", **REPEATED)
    add("--precision", metavar="PERCENT", help="the smallest slowdown to look for; default: 5")
    add("--steps", metavar="N", help="timed steps in a trial; default: chosen by a pilot")
    add("--allow-network", action="store_true", help=NETWORK)
    add_measuring_options(bisect)


def obey(options: argparse.Namespace) -> int:
    return run_notebook(options)
