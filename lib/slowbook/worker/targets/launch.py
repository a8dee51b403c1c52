"""Run a script, a module or a notebook once, as its owner would."""

import builtins
import importlib.util
import linecache
import os
import re
import runpy
import subprocess
import sys
import types
from typing import Any, List

from ...records.location import CELL
from ...records.messages import Target
from .. import stacks
from ..process import imports
from ..process.failures import BadSetting


def as_launched(target: Target, command: List[str]) -> Target:
    """Return what a rank is to run, from the arguments that its launcher gave to Python."""
    if command[0] == "-m":
        return Target(target.path, arguments=command[2:], module=command[1])
    return Target(os.path.abspath(command[0]), arguments=command[1:])


def run(target: Target) -> None:
    sys.argv = [target.path, *(target.arguments or ())]
    if target.launcher:
        _run_launcher(target.launcher, ["-m", target.module] if target.module else [target.path])
        return
    folder = os.getcwd() if target.module else os.path.dirname(os.path.realpath(target.path))
    sys.path.insert(0, folder)
    imports.make_way()
    if target.module:
        _run_module(target.module)
    elif target.cells is not None:
        _run_notebook(target)
    else:
        runpy.run_path(target.path, run_name="__main__")


def _run_launcher(launcher: List[str], script: List[str]) -> None:
    sys.argv[:1] = launcher + script
    try:
        main = importlib.import_module(launcher[0]).main
    except ImportError as error:
        message = "{} cannot start that launcher: {}. Name the job's Python with --python."
        raise BadSetting(message.format(sys.executable, error)) from None
    main()


def _run_module(name: str) -> None:
    spec = importlib.util.find_spec(name.partition(".")[0])
    if spec is None:
        raise BadSetting(
            "There is no module {} in this folder, or in {}. Start slowbook in the folder where "
            "you run it, or name its Python with --python.".format(name, sys.executable)
        )
    # Even if it is installed, its lines are the ones to show.
    stacks.claim(spec.submodule_search_locations or [spec.origin or name])
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_notebook(target: Target) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    shell = Shell()
    vars(main).update(get_ipython=lambda: shell)
    vars(builtins).setdefault("display", print)
    os.environ["MPLBACKEND"] = "Agg"
    os.chdir(os.path.dirname(target.path))
    for number, source in enumerate(target.cells or (), start=1):
        name = "{}{}{}".format(target.path, CELL, number)
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        exec(compile(source, name, "exec"), vars(main))


class Shell:
    """As much of IPython as changes what a job does. Magics that only show things are skipped."""

    def run_line_magic(self, name: str, line: str) -> Any:
        caller = sys._getframe(1)
        if name in ("time", "prun"):
            try:
                code = compile(line, "<magic>", "eval")
            except SyntaxError:
                code = compile(line, "<magic>", "exec")
            return eval(code, caller.f_globals, caller.f_locals)
        if name == "cd":
            os.chdir(os.path.expanduser(line.strip("'\" ")))
        elif name in ("env", "set_env") and re.search(r"[= ]", line):
            variable, value = re.split(r"[= ]+", line, maxsplit=1)
            os.environ[variable] = value
        elif name == "run":
            path, *sys.argv[1:] = [word for word in line.split() if word != "-i"]
            caller.f_globals.update(runpy.run_path(path, caller.f_globals, "__main__"))
        elif name in ("mkdir", "cp", "mv", "rm"):
            self.system("{} {}".format(name, line))
        return None

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name in ("bash", "sh"):
            self.system(cell)
        elif name in ("writefile", "file"):
            with open(line.split()[-1], "a" if "-a" in line.split() else "w") as file:
                file.write(cell)

    def system(self, command: str) -> None:
        print(*self.getoutput(command), sep="\n")

    def getoutput(self, command: str) -> Any:
        # The job's Python has its packages already, and every start would install them again.
        if re.search(r"\b(pip3?|conda|mamba|apt|apt-get) .*\binstall\b", command):
            return []
        names, variable = vars(sys.modules["__main__"]), re.compile(r"\{(\w+)\}|\$(\w+)")
        command = variable.sub(lambda m: str(names.get(m[1] or m[2], m[0])), command)
        return subprocess.getoutput(command).splitlines()
