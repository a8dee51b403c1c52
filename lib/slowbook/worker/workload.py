"""Load a workload file, check its settings and call its `build`."""

import difflib
import importlib.util
import inspect
import os
import random
import sys
from typing import Any, Callable, Dict, Iterator, Tuple

SHAPE = "build(device, **settings) must return (batches, step) or (batches, step, size)."


class Misuse(Exception):
    """The workload breaks the contract. A traceback would add nothing."""


def build(
    path: str, function: str, device: str, settings: Dict[str, Any], seed: int
) -> Tuple[Any, Callable[[Any], Any], Callable[[Any], float]]:
    _seed(seed)
    module = _load(path)
    where = "{}() in {}".format(function, os.path.basename(path))
    builder = getattr(module, function, None)
    if not callable(builder):
        raise Misuse("There is no {}. {}".format(where, SHAPE))
    _check_settings(builder, settings, where)
    _seed(seed)  # again, for libraries that the file has only now imported
    built = builder(device, **settings)
    if not (isinstance(built, (tuple, list)) and len(built) in (2, 3)):
        raise Misuse("{} returned a {}. {}".format(where, type(built).__name__, SHAPE))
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


def _check_settings(builder: Any, settings: Dict[str, Any], where: str) -> None:
    parameters = list(inspect.signature(builder).parameters.values())
    if not parameters:
        raise Misuse("{} takes no device. {}".format(where, SHAPE))
    if parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        return
    known = [parameter.name for parameter in parameters[1:]]
    for name in settings:
        if name not in known:
            closest = difflib.get_close_matches(name, known, n=1, cutoff=0)
            remedy = "It takes no settings."
            if closest:
                remedy = "It takes {}. Did you mean {}?".format(", ".join(known), closest[0])
            raise Misuse("Cannot set {}: {} has no such setting. {}".format(name, where, remedy))


def _seed(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
