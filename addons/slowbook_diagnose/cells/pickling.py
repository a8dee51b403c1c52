"""Pickle a notebook's variables so that a trial gets the same job."""

import importlib
import inspect
import types
from typing import Any

import cloudpickle

from slowbook_diagnose.cells.history import History
from slowbook_diagnose.cells.inside import copied


class _Globals(dict):
    """A placeholder for the notebook's globals, which unpickles as the trial's own globals."""

    def __reduce__(self) -> Any:
        return copied.namespace, ()


def module_for(history: History) -> Any:
    """Return a `pickle_module` with which `torch.save` can save a notebook's variables.

    `torch.save` is used because it preserves tensors that share memory.
    """

    class Pickler(cloudpickle.Pickler):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self.globals_ref[id(history.variables)] = _Globals()

        def reducer_override(self, value: Any) -> Any:
            """Tell pickle how to rebuild a value, using cloudpickle unless it is a special case."""
            return _reduced(value, history) or super().reducer_override(value)

    module = types.ModuleType("pickle")
    vars(module).update(Pickler=Pickler)
    return module


def _reduced(value: Any, history: History) -> Any:
    """Return a `__reduce__` tuple for a value that pickle would refuse or alter, or else None."""
    import torch
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

    kind = type(value)
    if kind is types.CodeType and (place := history.place_of(value)):
        return copied.code_of, place
    if kind is types.FunctionType and hasattr(value, "get_compiler_config"):
        compiler = inspect.getclosurevars(value).nonlocals.get("self")
        return compiler and (copied.compiled, (compiler, value._torchdynamo_orig_callable))  # noqa: SLF001
    if issubclass(kind, types.ModuleType) and kind is not types.ModuleType:
        return importlib.import_module, (value.__name__,)  # such as torch.backends.cudnn
    if issubclass(kind, torch.nn.Module) and (call := vars(value).get("_compiled_call_impl")):
        make, arguments, state, *_ = value.__reduce_ex__(2)
        return make, arguments, {**state, "_compiled_call_impl": call}
    if getattr(kind, "__getstate__", None) is torch.optim.Optimizer.__getstate__:
        # That method keeps three attributes. A scheduler's wrapper of `step` cannot be pickled.
        return object.__new__, (kind,), {n: v for n, v in vars(value).items() if n != "step"}
    if issubclass(kind, DataLoader):  # without the workers that it may have kept
        return object.__new__, (kind,), vars(value) | {"_iterator": None}
    if issubclass(kind, _BaseDataLoaderIter):
        loaders = (
            variable
            for variable in history.variables.values()
            if issubclass(type(variable), DataLoader)
        )
        for loader in loaders:
            if loader._index_sampler is value._index_sampler:  # noqa: SLF001
                return copied.batches_of, (loader,)
    if any(base.__module__ == "tqdm.std" for base in kind.__mro__) and hasattr(value, "total"):
        return copied.progress_bar, (value.iterable, value.total)
    shared = getattr(kind, "_shared_state", None)  # Accelerate's state objects share one dict
    if isinstance(shared, dict) and getattr(value, "__dict__", None) is shared:
        return copied.sharing, (kind, dict(vars(value)))
    return None
