"""Options and argument handling shared by the slowbook commands that run a job."""

import argparse
import shlex

from slowbook.cli.options import REPEATED, add_measuring_options
from slowbook.errors import BadInput
from slowbook.records.findings import Named

TARGET = "FILE.py:build, a notebook, or a command: in quotes, or last and after --"
TRACE = "; or a trace of PyTorch's profiler, or a folder with one for each rank"


def add_job_options(command: argparse.ArgumentParser, python: str = "the job's own Python") -> None:
    """Add the options of every command that runs a job. `python` is the help for --python."""
    add = command.add_argument
    add("--set", dest="settings", metavar="NAME=VALUE", help="a setting of the job", **REPEATED)
    add("--python", dest="interpreters", metavar="PATH", help=python, **REPEATED)
    network = "let the job send what it likes, in every trial; by default it may only read"
    add("--allow-network", action="store_true", help=network)
    add_measuring_options(command)


def normalize_arguments(words: list[str]) -> list[str]:
    """Rewrite slowbook's command line, so that argparse reads a job's command as one argument.

    The words after `--` are joined into one, and "-m module" becomes "python -m module".
    """
    if "--" in words:
        at = words.index("--")
        command, words = words[at + 1 :], words[:at]
        # Put it after any other jobs, since argparse needs positional arguments to be adjacent.
        place = next((n for n, word in enumerate(words) if word.startswith("--")), len(words))
        words[place:place] = [shlex.join(command)] if command[1:] else command
    return [f"python {word}" if word.startswith("-m ") else word for word in words]


def require_one_python(notebook: str, values: Named) -> None:
    """Raise BadInput if more than one --python was given."""
    if values.get("interpreters", [])[1:]:
        raise BadInput(f"{notebook} takes one --python. To compare two, use `slowbook compare`.")
