"""Set up the copy of a running notebook's variables that copying.py has written.

None of the notebook's earlier cells is run. Their functions are recompiled from the cells' text, so
that they keep their cell and line numbers, and so that line coverage includes them.
"""

import functools
import importlib
import inspect
import itertools
import linecache
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from slowbook.records.location import CELL
from slowbook.worker import patching
from slowbook.worker.function import BuildRunner
from slowbook.worker.machine import devices
from slowbook.worker.process.failures import BadSetting
from slowbook.worker.process.job import Job
from slowbook_diagnose.scripts.inside import random_state, sources
from slowbook_diagnose.scripts.inside.target import JobTarget, KernelVariables

FUNCTION = "slowbook_function"  # the variable that holds the function to measure, if any
BEFORE_THE_FUNCTION = CELL + "0"  # path suffix of a fix's code that runs before that function
Line = tuple[int, int] | None  # a cell's number, and a line of it

_cells: dict[int, tuple[str, str]] = {}  # by cell number: its path and its unpatched text
_namespaces: list[dict[str, Any]] = []


class CopiedVariables(KernelVariables):
    def restore(self, target: JobTarget, variables: dict[str, Any]) -> None:
        """Load a notebook's copied variables, torch settings and random state in this process."""
        sys.path[:] = self.search_path
        import torch

        _namespaces[:] = [variables]
        for number, text in enumerate(target.cells or (), start=1):
            _cells[number] = f"{target.path}{CELL}{number}", text
        stored = torch.load(self.path, weights_only=False)
        variables.update(stored["variables"])
        for name in stored["modules"]:
            importlib.import_module(name)
        for constructor, made, line in stored["made"]:
            _as_if_at(line, functools.partial(patching.announce, constructor, made))
        for setter, value, line in stored["settings"]:
            _as_if_at(line, functools.partial(_set, setter, value))
        random_state.set_state(stored["random"])

    def function_runner(self, job: Job) -> BuildRunner:
        """Return the runner for a job that is a function."""
        return CopiedFunction(job, self)


class CopiedFunction(BuildRunner):
    """Runs a function that was copied from a notebook."""

    def __init__(self, job: Job, copy: KernelVariables) -> None:
        super().__init__(job)
        self._copy = copy

    def _load(self) -> Any:
        """Load the function copied from the notebook, and return an object with a `build`.

        A function whose first argument is `device` is itself the `build`, which returns the batches
        and the step. Any other function is called as one step.
        """
        variables: dict[str, Any] = {"__name__": "__main__"}
        target = JobTarget.of(self._job.start.target)
        self._copy.restore(target, variables)
        exec(sources.of_a_cell(target.path + BEFORE_THE_FUNCTION, ""), variables)
        function = variables[FUNCTION]
        if list(inspect.signature(function).parameters)[:1] == ["device"]:
            return types.SimpleNamespace(build=function)

        def build(device: str, **settings: Any) -> Any:
            """Return endless batches, and a step that calls the function."""
            random_state.set_state(state)  # since the trial has set its own seed meanwhile
            return itertools.count(), lambda _: function(**settings)

        state = random_state.get_state(with_gpus=True)
        return types.SimpleNamespace(build=build)

    def _connect(self) -> None:
        """Select the trial's device: the copied variables' GPU, or else the requested device."""
        if self._job.start.device == "cpu" or devices.in_use() == "cpu":
            super()._connect()
        else:  # the notebook's variables are on their GPU already
            self._job.recorder.device = devices.connect(devices.in_use(), make_current=False)


def namespace() -> dict[str, Any]:
    """Return the trial's global variables, which the copied functions share."""
    return _namespaces[0]


class NotCopied:
    """A placeholder for a notebook variable that could not be copied. Using it raises."""

    def __init__(self, refusal: str) -> None:
        self.refusal = refusal

    def __reduce__(self) -> Any:
        return NotCopied, (self.refusal,)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        """Raise the error that says why this variable was not copied."""
        raise BadSetting(self.refusal)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and IPython probe for such attributes
            raise AttributeError(name)
        self._refuse()

    __iter__ = __next__ = __call__ = __getitem__ = __enter__ = __bool__ = _refuse


def compiled(compiler: Any, function: Any) -> Any:
    """Compile a function again, with the options that torch.compile was given."""
    return compiler(function)


def batches_of(loader: Any) -> Iterator[Any]:
    """Yield a loader's batches from a new epoch, in place of an iterator that can't be pickled."""
    yield from loader


def progress_bar(iterable: Any, total: Any) -> Any:
    """Return a new tqdm progress bar, to replace a copied one that writes to the notebook."""
    return importlib.import_module("tqdm").tqdm(iterable, total=total)


def sharing(kind: Any, state: dict[str, Any]) -> Any:
    """Rebuild an object that shares its attributes with all others of its class."""
    made = object.__new__(kind)
    made.__dict__ = kind._shared_state  # noqa: SLF001
    vars(made).update(state)
    return made


def code_of(cell: int, name: str, place: int) -> Any:
    """Return the code object of a function defined in a notebook cell, by its qualified name.

    `place` is its index among the cell's functions of that name, as there may be several.
    """
    return [piece for piece in _compiled(cell) if piece.co_qualname == name][place]


def nested_code(code: Any) -> Iterator[Any]:
    """Yield the code objects of all functions that are defined within this code."""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested_code(constant)


def _set(setter: str, value: Any) -> None:
    """Apply a torch setting by its dotted name: call it if it is a function, or else assign it."""
    *path, name = setter.split(".")
    owner = functools.reduce(getattr, path, sys.modules["torch"])
    if callable(getattr(owner, name)):
        getattr(owner, name)(value)
    elif getattr(owner, name) != value:  # setting TF32 in both ways makes reading it raise
        setattr(owner, name, value)


@functools.cache
def _compiled(cell: int) -> list[Any]:
    """Compile a cell, and return the code of its functions."""
    return list(nested_code(compile(_text(cell), _cells[cell][0], "exec")))


def _text(cell: int) -> str:
    """Return a cell's text, with any patch applied, and register it for tracebacks."""
    path = _cells[cell][0]
    text = sources.of_a_cell(*_cells[cell])
    linecache.cache[path] = len(text), None, text.splitlines(True), path
    return text


def _as_if_at(line: Line, act: Callable[[], object]) -> None:
    """Call `act` from a stack frame at a given cell and line, so that hooks record that line."""
    if line is None:
        act()
        return
    _text(line[0])
    exec(compile("\n" * (line[1] - 1) + "act()", _cells[line[0]][0], "exec"), {"act": act})
