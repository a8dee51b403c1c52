"""Hooks on every optimizer's step, which neither Dynamo nor a CUDA graph takes for the job's."""

import sys
from typing import Any, Callable

from slowbook.worker import patching


def call_before(hook: Callable[[Any], object]) -> None:
    from torch.optim import optimizer

    optimizer.register_optimizer_step_pre_hook(_kept_out(hook))


def call_after(hook: Callable[[Any], object]) -> None:
    from torch.optim import optimizer

    optimizer.register_optimizer_step_post_hook(_kept_out(hook))
    if sys.modules["torch"].__version__.startswith(("2.1.", "2.2.")):
        patching.wrap("torch._dynamo.eval_frame:TorchPatcher.patch", _keeping_hooks)


def is_capturing() -> bool:
    """While a CUDA graph is captured nothing runs, and waiting for the GPU is an error."""
    cuda = sys.modules["torch"].cuda
    return cuda.is_initialized() and cuda.is_current_stream_capturing()


def _keeping_hooks(patch_torch: Callable[[], None]) -> None:
    """In old releases, the first compiled call takes the hooks off every optimizer's `step`."""
    base = sys.modules["torch.optim"].Optimizer
    steps = {}
    for kind in base.__subclasses__():
        is_hooked = getattr(kind.step, "hooked", False)
        steps[kind] = kind.step if is_hooked else base.profile_hook_step(kind.step)
    patch_torch()
    for kind, step in steps.items():
        step.hooked, kind.step = True, step


def _kept_out(hook: Callable[[Any], object]) -> Any:
    import torch

    def calling(optimizer: Any, *_: Any) -> None:
        hook(optimizer)

    # Unlike torch.compiler.disable, it imports Dynamo only when it is first called.
    return torch._disable_dynamo(calling)  # noqa: SLF001
