"""The commands and their options."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from slowbook.records.findings import Named

REPEATED: Named = {"action": "append", "default": []}


def parser(added: Sequence[Callable[[Any], None]] = ()) -> argparse.ArgumentParser:
    """Build the argument parser. Each function in `added` adds an add-on's command."""
    top = argparse.ArgumentParser(
        prog="slowbook", description="Reproduce, explain and publish PyTorch slowdowns."
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("list", help="list the notebooks")

    run = commands.add_parser("run", help="run notebooks and write reports", allow_abbrev=False)
    add = run.add_argument
    add("notebooks", nargs="*", metavar="NOTEBOOK", help="a name or a path; default: the workbook")
    add("-p", dest="parameters", nargs=2, metavar=("NAME", "VALUE"), help="a parameter", **REPEATED)
    add("-f", dest="files", type=Path, metavar="FILE", help="YAML or JSON parameters", **REPEATED)
    add("--quick", action="store_true", help="a smoke run, without intervals")
    add("--grid", metavar="NAME=V1,V2", help="run every combination of these values", **REPEATED)
    add("--resume", action="store_true", help="run only what this grid's last attempt lacks")
    add("--executor", choices=["local", "slurm"], default="local", help="where the runs are made")
    add_measuring_options(run)
    add = run.add_argument_group("each Slurm job").add_argument
    add("--partition", metavar="NAME")
    add("--gpus", type=int, metavar="N", help="default: 1 with --device cuda, or else 0")
    add("--cpus", type=int, metavar="N", help="default: 2")
    add("--time-limit", type=int, metavar="MINUTES", help="default: twice the budget, plus 15")

    for add_command in added:
        add_command(commands)

    cached = commands.add_parser("environments", help="list or remove cached environments")
    cached.add_argument("--remove", nargs="+", default=[], metavar="NAME", help="remove these")
    cached.add_argument("--remove-all", action="store_true", help="remove them all")

    doctor = commands.add_parser("doctor", help="check this machine", allow_abbrev=False)
    add_measuring_options(doctor)

    about = "measure the four slowdowns in a few minutes, and write one small file"
    add = commands.add_parser("survey", help=about, allow_abbrev=False).add_argument
    add("--output", type=Path, metavar="FILE.json", help="default: a new file in runs/")
    add("--device", metavar="auto|cpu|cuda|cuda:N", help="auto takes a GPU if there is one")
    add("--budget", metavar="SECONDS", help="for the whole survey; default: 360, or 600 on a GPU")
    add("--quick", action="store_true", help="a smoke run, without intervals")
    add("--keep", type=Path, metavar="DIR", help="keep the runs here, with figures and raw trials")

    report = commands.add_parser("report", help="render stored runs again", allow_abbrev=False)
    add = report.add_argument
    about = "a run, a survey file, or a folder of them; default: all in runs/"
    add("runs", nargs="*", type=Path, metavar="RUN", help=about)
    add("--runs", dest="runs_dir", type=Path, default=Path("runs"), metavar="DIR")
    add("--reports", dest="reports_dir", type=Path, default=Path("reports"), metavar="DIR")

    init = commands.add_parser("init", help="copy the notebooks out, to edit them")
    init.add_argument("folder", nargs="?", type=Path, default=Path("notebooks"), metavar="DIR")
    return top


def add_measuring_options(command: argparse.ArgumentParser) -> None:
    """Add the options that every measuring command has."""
    add = command.add_argument
    add("--device", metavar="auto|cpu|cuda|cuda:N", help="auto takes a GPU if there is one")
    add(
        "--budget",
        metavar="SECONDS",
        help="a cap on each notebook's measuring; default: until decided",
    )
    add("--runs", dest="runs_dir", metavar="DIR", help="where runs are stored; default: runs")
    add("--reports", dest="reports_dir", metavar="DIR", help="where pages go; default: reports")
    add("--json", action="store_true", help="print one finding a line on standard output")
