"""Stand between the job and its models: the modules that no other module calls."""

import functools
import sys
from typing import Any, Callable, ContextManager, List

from slowbook.worker import patching, stacks
from slowbook.worker.process import identity


def module_calls_through(wrapper: Callable[[Any, Any, Any, Any], Any]) -> ContextManager[None]:
    """Give `wrapper` each module's call: a function that makes it, the module and its arguments."""
    import torch

    call = torch.nn.Module.__call__
    is_compiling = compiling_check()

    def calling(module: Any, *arguments: Any, **options: Any) -> Any:
        if is_compiling():
            return call(module, *arguments, **options)
        return wrapper(functools.partial(call, module), module, arguments, options)

    return patching.replaced(torch.nn.Module, "__call__", calling)


def calls_through(wrapper: Callable[[Any, Callable[[], Any]], Any]) -> ContextManager[None]:
    """`wrapper` gets the model, and a function that makes the call. Losses are not models."""
    running: List[Any] = []

    def calling(call: Any, module: Any, arguments: Any, options: Any) -> Any:
        if running or not _is_a_model(module):
            return call(*arguments, **options)
        running.append(module)
        try:
            return wrapper(module, lambda: call(*arguments, **options))
        finally:
            running.pop()

    return module_calls_through(calling)


def compiling_check() -> Callable[[], bool]:
    """Return a function that is True while Dynamo traces, so that it can skip our hooks."""
    import torch

    if hasattr(torch.compiler, "is_compiling"):
        return torch.compiler.is_compiling
    # Before torch 2.3, Dynamo would also compile each of our hooks as a function of the job's.
    patching.after_import("torch._dynamo.skipfiles", _keep_dynamo_out)
    return torch._utils.is_compiling  # noqa: SLF001


def _keep_dynamo_out() -> None:
    skipfiles = sys.modules["torch._dynamo.skipfiles"]
    skipfiles.SKIP_DIRS.extend(stacks.OURS)
    skipfiles._recompile_re()  # noqa: SLF001


def _is_a_model(module: Any) -> bool:
    return identity.is_the_loop() and next(module.parameters(), None) is not None
