"""`%%diagnose`: diagnose a cell as it stands, on a copy of the Jupyter kernel's variables."""

import argparse
import inspect
import json
import shlex
from typing import Any, NoReturn

from IPython import get_ipython
from IPython.display import display

from slowbook.errors import BadInput
from slowbook.measure.arm import Arm
from slowbook_diagnose.cells.copying import KernelCopy
from slowbook_diagnose.diagnosis.whole import run_diagnosis


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise BadInput for a bad option, where argparse would exit the Jupyter kernel."""
        raise BadInput(f"{message}. {' '.join(self.format_usage().split())}")


def register(shell: Any) -> None:
    """Register `%%diagnose` with the IPython shell."""
    shell.register_magic_function(diagnose, "cell")
    if _allow_an_empty_cell not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.append(_allow_an_empty_cell)


def _allow_an_empty_cell(lines: list[str]) -> list[str]:
    """Add a blank line to a bare `%%diagnose --help`, since IPython refuses an empty cell."""
    return [*lines, "\n"] if len(lines) == 1 and lines[0].startswith("%%diagnose") else lines


def diagnose(line: str, cell: str) -> None:
    """Find why this cell is slow, and hand it back faster. The kernel itself does not run it.

    %%diagnose [-o NAME] [--budget SECONDS] [--device DEVICE] [--allow-network]
               [--runs DIR] [--reports DIR] [--json]

    -o keeps the result in a variable. The rest are those of `slowbook diagnose`.
    """
    options, shell = _parsed(line), get_ipython()
    if options.pop("help") or not cell.strip():
        print(inspect.getdoc(diagnose))
        return
    name, prints_json = options.pop("name"), options.pop("json")
    if name is not None and not name.isidentifier():
        raise BadInput(f"-o needs the name of a variable, and {name} is none.")
    copying = KernelCopy(cell)
    job = Arm(copying.target, "as it is")
    job.changes = (copying,)
    with copying.measuring():
        result = run_diagnosis(job, **options)
        if prints_json:
            print(json.dumps(result.finding))
        else:
            display(result)
    if name:
        shell.user_ns[name] = result
    if result.code:
        shell.set_next_input(result.code)


def _parsed(line: str) -> dict:
    """Parse the options of `%%diagnose`."""
    parser = _Options("%%diagnose", add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-o", dest="name", metavar="NAME")
    parser.add_argument("--budget", metavar="SECONDS")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--allow-network", action="store_true")
    parser.add_argument("--runs", dest="runs_dir", metavar="DIR")
    parser.add_argument("--reports", dest="reports_dir", metavar="DIR")
    parser.add_argument("--json", action="store_true")
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        parser.error(str(error))
    return vars(parser.parse_args(words))
