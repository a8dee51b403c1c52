"""Copy what a cell or a function uses from the running notebook, for trials to work on."""

import ast
import gc
import json
import shutil
import sys
import tempfile
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from slowbook import temporary
from slowbook.errors import BadInput
from slowbook.measure import machine
from slowbook.measure.arm import Change
from slowbook.records.findings import Named
from slowbook.records.location import KERNEL
from slowbook.worker.machine import devices, nvml
from slowbook.worker.process.job import Target
from slowbook_diagnose.cells import pickling, torch_state
from slowbook_diagnose.cells.history import History, names_in
from slowbook_diagnose.cells.inside import copied
from slowbook_diagnose.scripts.cells import as_python
from slowbook_diagnose.scripts.inside.random_state import get_state, set_state

ROOM = 2.5  # times the copy's size: for its file, which may be in RAM, and a trial that loads it


class KernelCopy(Change):
    """Makes trials run a cell or function on a copy of the Jupyter kernel's variables.

    The copy is on disk while the `measuring` context is open.
    """

    allows_forks = False

    def __init__(self, job: str | Callable[..., Any]) -> None:
        super().__init__()
        self._job, self._depth = job, 0
        self._folder = Path(tempfile.mkdtemp(dir=temporary.folder().path))
        self.target = str(self._folder / KERNEL)
        weakref.finalize(self, shutil.rmtree, self._folder, True)
        self._write_notebook(History())

    def __str__(self) -> str:
        return "a copy of the notebook's variables"

    def located(self, target: Target) -> Target:
        """Return the description of what to run, changed to use the copied notebook variables."""
        function = "build" if callable(self._job) else None
        return target.replace(function=function, copy=self._copy, folder=str(Path.cwd()))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Keep a copy of the notebook's variables on disk for the length of the block.

        Afterwards, delete the copy and restore the Jupyter kernel's random state.
        """
        import torch  # noqa: F401 - so that torch's random generator is saved too

        path, self._depth = self._folder / "variables.pt", self._depth + 1
        generators = get_state()
        try:
            if self._depth == 1:
                self._write(path)
            yield
        finally:
            set_state(generators)
            self._depth -= 1
            if not self._depth:
                path.unlink(missing_ok=True)

    def _write(self, path: Path) -> None:
        """Save the notebook variables that the job uses, torch's settings and the random state."""
        import torch

        history = History()
        variables = self._variables(history)
        survey = _inspect_variables(variables, history, self._assigned())
        # A fix may refer by name to anything that the copy holds, such as the model or its class.
        for name, value in history.variables.items():
            if id(value) in survey.seen and history.is_the_users(name) and name[0] != "_":
                variables.setdefault(name, value)
        made = []
        for constructor, instance in survey.made.values():
            names = [name for name, value in variables.items() if value is instance]
            line, reads = history.assignment(names[0]) if names else (None, set[str]())
            if line or torch_state.is_needed(constructor):
                made.append((constructor, instance, line))
            # A patch may rebuild a DataLoader, so copy the variables that it was built from.
            for name in filter(history.is_the_users, reads if "Loader" in constructor else ()):
                with suppress(BadInput):
                    _inspect_variables({name: history.variables[name]}, history, set())
                    variables[name] = history.variables[name]
        _require_room(survey, self._folder)
        stored: Named = {
            "variables": variables,
            "made": made,
            "modules": self._submodules(variables),
        }
        # An optimizer imports this at its first step. The notebook has already paid that cost.
        stored["modules"] += ["torch._dynamo"] if "torch._dynamo" in sys.modules else []
        stored |= {"settings": torch_state.settings(history), "random": get_state(with_gpus=True)}
        torch.save(stored, path, pickle_module=pickling.module_for(history))
        self._write_notebook(history)

    def _variables(self, history: History) -> Named:
        """Return the notebook variables that the measured cell reads, or the measured function."""
        names = ["torch"] if "torch" in history.variables else []
        if isinstance(self._job, str):
            names += filter(history.is_the_users, sorted(names_in(self._tree(), ast.Load)))
        functions = {} if isinstance(self._job, str) else {copied.FUNCTION: self._job}
        return {name: history.variables[name] for name in names} | functions

    def _assigned(self) -> set[str]:
        """Return the names that the measured cell assigns, whose old values it may never read."""
        return names_in(self._tree(), ast.Store) if isinstance(self._job, str) else set()

    def _tree(self) -> ast.Module:
        """Return the syntax tree of the measured cell, or raise BadInput on a syntax error."""
        try:
            return ast.parse(as_python(f"\n{self._job}"))
        except SyntaxError as error:
            raise BadInput(f"Line {error.lineno} of the cell: {error.msg}.") from None

    def _submodules(self, variables: Named) -> list[str]:
        """Return the submodules that the cell uses. After `import a.b`, only `a` is a variable."""
        if not isinstance(self._job, str):
            return []
        words = {node.attr for node in ast.walk(self._tree()) if isinstance(node, ast.Attribute)}
        packages = {
            variable.__name__
            for variable in variables.values()
            if type(variable) is types.ModuleType
        }
        parts = (name.split(".") for name in list(sys.modules))
        return [".".join(p) for p in parts if p[0] in packages and p[1:] and set(p[1:]) <= words]

    def _write_notebook(self, history: History) -> None:
        """Write a notebook file for trials, holding only the cells that the job refers to.

        The other cells are left empty, so that each cell keeps its execution number.
        """
        numbers = range(1, len(history.cells))
        sources = [history.cells[n] if n in history.used else "" for n in numbers]
        if isinstance(self._job, str):
            sources[-1:] = [f"\n{self._job}"]  # a blank line stands for the %%diagnose line
        plain: Named = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        variables, search_path = str(self._folder / "variables.pt"), list(map(str, sys.path))
        self._copy = copied.CopiedVariables(variables, search_path, list(history.variables))
        notebook = {
            "nbformat": 4,
            "nbformat_minor": 4,
            "metadata": {},
            "cells": [plain | {"source": source} for source in sources],
        }
        Path(self.target).write_text(json.dumps(notebook))


class _CopyInspector:
    """Pickles values without keeping the bytes, to find their size and what they contain."""

    def __init__(self) -> None:
        self.bytes = Counter[Any]()  # by the GPU's index, or by None for the host
        self.seen: set[int] = set()  # the ids of the notebook's variables that were met
        self.made: dict[int, tuple[str, Any]] = {}  # with the constructor that slowbook watches
        self.latest: Any = None
        self._storages: set[int] = set()

    def write(self, data: Any) -> None:
        """Count pickled bytes, as a file's `write` would receive them."""
        self.bytes[None] += memoryview(data).nbytes

    def inspect(self, value: Any, history: History) -> None:
        """Pickle a value without saving it, and record its size and the objects that it holds."""
        import torch

        survey, named = self, set(map(id, history.variables.values()))

        class Surveying(pickling.module_for(history).Pickler):  # type: ignore[misc]
            def persistent_id(self, variable: Any) -> Any:
                """Record each object being pickled, and count tensor bytes without copying them."""
                survey.latest = variable
                if id(variable) in named:
                    survey.seen.add(id(variable))
                if not torch.is_storage(variable):
                    if constructor := torch_state.constructor_of(variable):
                        survey.made[id(variable)] = constructor, variable
                    return None
                storage = getattr(variable, "_untyped_storage", variable)
                if storage.data_ptr() not in survey._storages:  # noqa: SLF001
                    survey._storages.add(storage.data_ptr())  # noqa: SLF001
                    survey.bytes[storage.device.index if storage.is_cuda else None] += (
                        storage.nbytes()
                    )
                return 0

        Surveying(self).dump(value)


def _inspect_variables(variables: Named, history: History, assigned: set[str]) -> _CopyInspector:
    """Return the size and contents of notebook variables, or raise BadInput if one can't pickle.

    A variable in `assigned`, which the cell overwrites, is instead replaced by a placeholder that
    raises only if it is used.
    """
    survey = _CopyInspector()
    with suppress(Exception):
        survey.inspect(variables, history)
        return survey
    for name, value in list(variables.items()):
        try:
            (survey := _CopyInspector()).inspect(value, history)
        except Exception as error:
            refusal = _not_copied(name, value, survey.latest, error, history)
            if name not in assigned:
                raise BadInput(refusal) from None
            variables[name] = copied.NotCopied(refusal)
    (survey := _CopyInspector()).inspect(variables, history)
    return survey


def _not_copied(name: str, value: Any, part: Any, error: Exception, history: History) -> str:
    """Return the error message for a variable that cannot be copied."""
    name = getattr(value, "__name__", "the function") if name == copied.FUNCTION else name
    part_name = next(
        (n for n, variable in history.variables.items() if variable is part and n[0] != "_"), ""
    )
    what = f"{name} cannot be copied"
    if part is not value:
        what += f", since it uses {part_name or f'a {type(part).__name__}'}"
    return (
        f"{what}: {error}. Trials work on a copy, so that your variables stay as they are. "
        f"Make {part_name or name} inside the cell or function, or leave it out."
    )


def _require_room(survey: _CopyInspector, folder: Path) -> None:
    """Raise BadInput if the copied variables would not fit in memory, on disk or on the GPU."""
    import torch

    whole, on_host = survey.bytes.total(), survey.bytes[None]
    limits = {
        "memory": (ROOM * on_host + whole - on_host, machine.available_bytes()),
        f"room in {tempfile.gettempdir()}": (whole, shutil.disk_usage(folder).free),
    }
    if torch.cuda.is_initialized():
        _free_gpu_cache()
    for index in survey.bytes.keys() - {None}:
        free = torch.cuda.mem_get_info(index)[0]
        limits[f"memory on cuda:{index}"] = 1.5 * survey.bytes[index], free
    for what, (needed, free) in limits.items():
        if needed > free:
            raise BadInput(
                f"A copy of the variables that this uses needs {needed / 2**30:.3g} GiB of {what}, "
                f"and {free / 2**30:.3g} GiB are free. Use less of the data, or free what you do "
                "not need; or save the notebook, stop its kernel, and diagnose the saved file."
            )


def _free_gpu_cache() -> None:
    """Free this process's cached GPU memory, and raise BadInput if its GPU cannot be shared."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    for index in devices.gpus_in_use():
        if nvml.Card(index).describe("").exclusive:
            raise BadInput(
                f"cuda:{index} is in exclusive-process mode, and this kernel is using it, so no "
                "trial can. Save the notebook, stop its kernel, and run `slowbook diagnose` on the "
                "saved file."
            )
