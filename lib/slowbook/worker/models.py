"""Intercept the job's calls of its models. A model is a module that no other module calls."""

import contextlib
import functools
import sys
from typing import Any, Callable, ContextManager, Iterator, List

from slowbook.worker import patching, stacks
from slowbook.worker.process import identity

_wrappers: List[Callable[[Any, Any, Any, Any], Any]] = []
_patch = contextlib.ExitStack()


@contextlib.contextmanager
def module_calls_through(wrapper: Callable[[Any, Any, Any, Any], Any]) -> Iterator[None]:
    """Route each `nn.Module` call in the block to `wrapper(call, module, arguments, options)`.

    All wrappers share one patch of `Module.__call__`, so they can be removed in any order.
    """
    if not _wrappers:
        _patch.enter_context(_patch_module_calls())
    _wrappers.append(wrapper)
    try:
        yield
    finally:
        _wrappers.remove(wrapper)
        if not _wrappers:
            _patch.close()


def _patch_module_calls() -> ContextManager[None]:
    """Return a context manager that routes `Module.__call__` through the registered wrappers."""
    import torch

    original = torch.nn.Module.__call__
    is_compiling = compiling_check()

    def calling(_module: Any, *arguments: Any, **options: Any) -> Any:
        """Call a module through every wrapper, unless Dynamo is tracing it."""
        if is_compiling():
            return original(_module, *arguments, **options)
        call: Any = functools.partial(original, _module)
        for wrapper in _wrappers:
            call = _wrapped(call, wrapper, _module)
        return call(*arguments, **options)

    return patching.replaced(torch.nn.Module, "__call__", calling)


def _wrapped(call: Any, wrapper: Any, module: Any) -> Any:
    """Return a function that passes `call`, `module` and its own arguments to `wrapper`."""
    return lambda *arguments, **options: wrapper(call, module, arguments, options)


def calls_through(wrapper: Callable[[Any, Callable[[], Any]], Any]) -> ContextManager[None]:
    """Return a context manager that routes every call of a model to `wrapper(model, call)`.

    A model is an outermost `nn.Module` with parameters, so a loss with none is not a model.
    """
    running: List[Any] = []

    def calling(call: Any, module: Any, arguments: Any, options: Any) -> Any:
        """Call the wrapper for an outermost model, and call any other module directly."""
        if running or not _is_a_model(module):
            return call(*arguments, **options)
        running.append(module)
        try:
            return wrapper(module, lambda: call(*arguments, **options))
        finally:
            running.pop()

    return module_calls_through(calling)


def compiling_check() -> Callable[[], bool]:
    """Return a function that says whether Dynamo is tracing, so that our hooks can be skipped."""
    import torch

    if hasattr(torch.compiler, "is_compiling"):
        return torch.compiler.is_compiling
    # Before torch 2.3, Dynamo would also compile each of our hooks as a function of the job's.
    patching.after_import("torch._dynamo.skipfiles", _keep_dynamo_out)
    return torch._utils.is_compiling  # noqa: SLF001


def _keep_dynamo_out() -> None:
    """Tell Dynamo, before torch 2.3, not to compile slowbook's own files."""
    skipfiles = sys.modules["torch._dynamo.skipfiles"]
    skipfiles.SKIP_DIRS.extend(stacks.OURS)
    skipfiles._recompile_re()  # noqa: SLF001


def _is_a_model(module: Any) -> bool:
    """Say whether a module has parameters, and is being called by the training thread."""
    return identity.is_training_thread() and next(module.parameters(), None) is not None
