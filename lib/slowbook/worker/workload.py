"""Load a workload file, check its settings and call its `build`."""

import importlib.util
import os
import random
import re
import sys
from typing import Any, Callable, Dict, Iterator, Tuple

from .settings import BadSetting, bind

SHAPE = "build(device, **settings) must return (batches, step) or (batches, step, size)."


class Misuse(Exception):
    """The workload breaks the contract. A traceback would add nothing."""


def build(
    path: str, function: str, device: str, settings: Dict[str, Any], seed: int
) -> Tuple[Any, Callable[[Any], Any], Callable[[Any], float]]:
    seed_all(seed)
    honour_thread_variables(path)
    module = _load(path)
    where = "{}() in {}".format(function, os.path.basename(path))
    builder = getattr(module, function, None)
    if not callable(builder):
        raise BadSetting("There is no {}. {}".format(where, SHAPE))
    settings = bind(builder, settings, where)
    seed_all(seed)  # again, for libraries that the file has only now imported
    built = builder(device, **settings)
    if not (isinstance(built, (tuple, list)) and len(built) in (2, 3)):
        raise Misuse("{} returned one {}. {}".format(where, type(built).__name__, SHAPE))
    iterable = hasattr(built[0], "__iter__") or hasattr(built[0], "__getitem__")
    if not (iterable and all(callable(item) for item in built[1:])):
        kinds = ", ".join(type(item).__name__ for item in built)
        raise Misuse("{} returned ({}). {}".format(where, kinds, SHAPE))
    return built[0], built[1], built[2] if len(built) == 3 else leading_dimension


def tensors(value: Any) -> Iterator[Any]:
    """Yield the tensors and arrays in a batch, however it is nested."""
    if hasattr(value, "shape"):
        yield value
    elif isinstance(value, (tuple, list)) or hasattr(value, "keys"):
        for item in value.values() if hasattr(value, "keys") else value:
            yield from tensors(item)


def leading_dimension(batch: Any) -> float:
    for tensor in tensors(batch):
        return tensor.shape[0] if len(tensor.shape) else 1
    return 1


def honour_thread_variables(path: str) -> None:
    """A file may set OMP_NUM_THREADS before it imports torch, which we have imported already."""
    with open(path, errors="replace") as file:
        opening = re.split(r"(?m)^(?:import|from) torch\b", file.read())[0]
    found = re.search(r"(?m)^os\.environ\[.(?:OMP|MKL)_NUM_THREADS.\] *= *.(\d+)", opening)
    if found and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(int(found.group(1)))


def _load(path: str) -> Any:
    folder, filename = os.path.split(path)
    name = os.path.splitext(filename)[0]
    sys.path.insert(0, folder)
    sys.argv = [path]
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    # Under its own name, so that loader workers can unpickle its classes.
    sys.modules.setdefault(name, module)
    # Never from cached bytecode, which can miss an edit made within the same second.
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), module.__dict__)
    return module


def seed_all(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
