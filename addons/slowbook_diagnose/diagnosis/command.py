"""The command `slowbook diagnose`."""

import argparse
from typing import Any

from slowbook.cli.commands import run_notebook
from slowbook.cli.options import REPEATED, add_measuring_options
from slowbook.records.findings import Named
from slowbook_diagnose.scripts.command import NETWORK, TARGET, TRACE, require_one_python
from slowbook_diagnose.scripts.command import tidy as tidy
from slowbook_diagnose.traces import reading
from slowbook_diagnose.traces.command import publish_traces


def add_to(commands: Any) -> None:
    diagnose = commands.add_parser("diagnose", help="find why a job is slow", allow_abbrev=False)
    add = diagnose.add_argument
    add("target", metavar="TARGET", help=TARGET + TRACE)
    add("--set", dest="settings", metavar="NAME=VALUE", help="a setting of the target", **REPEATED)
    add("--python", dest="interpreters", metavar="PATH", help="the job's own Python", **REPEATED)
    add("--allow-network", action="store_true", help=NETWORK)
    add_measuring_options(diagnose)


def obey(options: argparse.Namespace) -> int:
    if options.target and reading.is_a_trace(options.target):
        return publish_traces(options, [options.target])
    return run_notebook(options)


def check_parameters(values: Named) -> None:
    require_one_python("diagnose", values)
