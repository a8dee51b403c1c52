"""Set up the copy of a running notebook's variables that launch/copying.py has written.

None of its earlier cells is run. Their functions are given code that is compiled from their text,
so that they have their cells' lines, and so that a patch and line coverage reach into them.
"""

import ast
import functools
import importlib
import inspect
import linecache
import pickle
import sys
import types
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from ...records.location import CELL
from ...records.messages import Target
from ...worker import patching, random_state
from . import sources

FUNCTION = "slowbook_function"  # the variable that holds it, where a function is the job
Line = Optional[Tuple[int, int]]  # a cell's number, and a line of it

_cells: Dict[int, Tuple[str, str]] = {}  # each one's path, and its text as the user has it
_namespaces: List[Dict[str, Any]] = []


def restore(target: Target, variables: Dict[str, Any]) -> None:
    assert target.copy
    sys.path[:] = target.copy.search_path
    import torch

    _namespaces[:] = [variables]
    for number, text in enumerate(target.cells or (), start=1):
        _cells[number] = "{}{}{}".format(target.path, CELL, number), text
    loading = types.ModuleType("pickle")
    vars(loading).update(Unpickler=_Unpickler, load=pickle.load)
    stored = torch.load(target.copy.path, pickle_module=loading, weights_only=False)
    variables.update(stored["variables"])
    for name in stored["modules"]:
        importlib.import_module(name)
    for constructor, made, line in stored["made"]:
        _as_if_at(line, functools.partial(patching.announce, constructor, made))
    for number in list(_cells)[: None if target.function else -1]:
        _run_what_a_patch_adds(number, variables)
    for setter, value, line in stored["settings"]:
        _as_if_at(line, functools.partial(_set, setter, value))
    random_state.set_state(stored["random"])


def as_a_workload(target: Target) -> Any:
    """A function that takes the device first is a `build`. Any other is one step."""
    variables: Dict[str, Any] = {"__name__": "__main__"}
    restore(target, variables)
    function = variables[FUNCTION]
    if list(inspect.signature(function).parameters)[:1] == ["device"]:
        return types.SimpleNamespace(build=function)

    def build(device: str, **settings: Any) -> Any:
        random_state.set_state(state)  # as the trial's own seed has come between
        return range(1 << 60), lambda _: function(**settings)

    state = random_state.get_state(with_gpus=True)
    return types.SimpleNamespace(build=build)


def namespace() -> Dict[str, Any]:
    return _namespaces[0]


def sharing(kind: Any, state: Dict[str, Any]) -> Any:
    """Return an object whose attributes are those of all others of its class."""
    made = object.__new__(kind)
    made.__dict__ = kind._shared_state  # noqa: SLF001
    vars(made).update(state)
    return made


def code_of(cell: int, name: str, place: int) -> Any:
    """Return the code of the function with that qualified name, of which there may be several."""
    return [each for each in _compiled(cell) if each.co_qualname == name][place]


def nested_code(code: Any) -> Iterator[Any]:
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield each
            yield from nested_code(each)


def _set(setter: str, value: Any) -> None:
    """Call the function of torch with that name, or else assign to that name."""
    *path, name = setter.split(".")
    owner = functools.reduce(getattr, path, sys.modules["torch"])
    if callable(getattr(owner, name)):
        getattr(owner, name)(value)
    else:
        setattr(owner, name, value)


@functools.lru_cache(maxsize=None)
def _compiled(cell: int) -> List[Any]:
    return list(nested_code(compile(_text(cell), _cells[cell][0], "exec")))


def _text(cell: int) -> str:
    path = _cells[cell][0]
    text = sources.of_a_cell(*_cells[cell])
    linecache.cache[path] = len(text), None, text.splitlines(True), path
    return text


def _as_if_at(line: Line, act: Callable[[], object]) -> None:
    """Our hooks note the user's line that makes or sets a thing, and so does a patch."""
    if line is None:
        act()
        return
    _text(line[0])
    exec(compile("\n" * (line[1] - 1) + "act()", _cells[line[0]][0], "exec"), {"act": act})


def _run_what_a_patch_adds(cell: int, variables: Dict[str, Any]) -> None:
    """Such as an import, or a loader that is made in another way."""
    path, unchanged = _cells[cell]
    if _text(cell) != unchanged:
        known = set(map(ast.dump, ast.parse(unchanged).body))
        new = [each for each in ast.parse(_text(cell)).body if ast.dump(each) not in known]
        new = [each for each in new if not isinstance(each, (ast.FunctionDef, ast.ClassDef))]
        exec(compile(ast.Module(new, []), path, "exec"), variables)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """In a trial, this module has another name."""
        is_ours = module == "slowbook.launch.inside.copied"
        return globals()[name] if is_ours else super().find_class(module, name)
